"""A call of `decode_attention_fwd_paged`, and its checks."""

from typing import NamedTuple

import torch

from .._runtime import (
    ANY_FLOAT,
    ANY_INTEGER,
    AnyTensor,
    UnsupportedError,
    UnsupportedTypeError,
    check_integer,
    check_number,
    check_tensor,
    checked_flag,
    is_tensor,
)
from ..decode.buffers import check_contiguous, check_output
from ..decode.operands import FP8_FORMATS, check_heads, check_rows, checked_scoring
from ..decode.scales import checked_scale
from ..limits import FLOATS
from .call import check_pools

_INDEX_DTYPES = (torch.int32, torch.int64)
# The list of slots then takes 1 GiB. A server sizes its cache without allowing for it.
_MOST_LISTED_TOKENS = 2**28


class PagedForward(NamedTuple):
    q: AnyTensor
    k_buffer: AnyTensor
    v_buffer: AnyTensor
    o: AnyTensor
    lse: AnyTensor
    req_to_token: AnyTensor
    b_seq_len: AnyTensor
    attn_logits: AnyTensor
    num_kv_splits: int
    sm_scale: float
    page_size: int
    logit_cap: float
    k_scale: AnyTensor
    v_scale: AnyTensor
    is_mla: bool
    sliding_window: int | None


def checked(call: PagedForward) -> PagedForward:
    """With its numbers and flags in the types of the registered op, and None for the scales that do not apply."""
    q, k, v = call[:3]
    check_tensor("q", q, ("batch", "heads", "d"), FLOATS, lacking=ANY_FLOAT)
    check_integer("page_size", call.page_size, least=1)
    _check_caches(q, k, v, call.page_size)
    _check_buffers(call)
    window = _checked_window(call)
    check_number("sm_scale", call.sm_scale)
    scale, cap = checked_scoring("sm_scale", call.sm_scale, "logit_cap", call.logit_cap, q.shape[2])
    k_scale, v_scale = _checked_scale("k_scale", call.k_scale, k), _checked_scale("v_scale", call.v_scale, v)
    from_keys = checked_flag("is_mla", call.is_mla) and bool(q.shape[1] != k.shape[-2])
    if from_keys and v.shape[-1] > k.shape[-1]:
        raise ValueError(f"is_mla needs v_buffer no wider than k_buffer, got {v.shape[-1]} and {k.shape[-1]} channels")
    options = call.num_kv_splits, scale, call.page_size, cap, k_scale, v_scale, from_keys, window
    return PagedForward(*call[:8], *options)


def in_pages(cache: AnyTensor, page_size: int) -> AnyTensor:
    if cache.ndim == 4:
        return cache
    slots, kv_heads, channels = cache.shape
    strides = (page_size * cache.stride(0), *cache.stride())
    return cache.as_strided((slots // page_size, page_size, kv_heads, channels), strides)


def _check_caches(q: AnyTensor, k: AnyTensor, v: AnyTensor, page_size: int) -> None:
    slots = ("slots",) if is_tensor(k) and k.ndim == 3 else ("pages", "page_size")
    check_tensor("k_buffer", k, (*slots, "kv_heads", q.shape[2]), (q.dtype, *FP8_FORMATS), q.device, ANY_FLOAT)
    check_tensor("v_buffer", v, (*k.shape[:-1], "d_v"), (k.dtype,), q.device, ANY_FLOAT)
    check_heads(q.shape[1], k.shape[-2], q.shape[2], v.shape[-1], "k_buffer", "v_buffer")
    if (k.shape[0] % page_size != 0) if k.ndim == 3 else (k.shape[1] != page_size):
        raise ValueError(f"k_buffer must hold whole pages of page_size = {page_size}, got shape {list(k.shape)}")
    check_pools(in_pages(k, page_size), in_pages(v, page_size), "k_buffer", "v_buffer")


def _check_buffers(call: PagedForward) -> None:
    (batch, heads, _), device, value_size = call.q.shape, call.q.device, call.v_buffer.shape[-1]
    check_output(call.o, call.q, value_size)
    check_tensor("lse", call.lse, (batch, heads), (torch.float32,), device, ANY_FLOAT)
    check_contiguous("lse", call.lse)
    check_rows("req_to_token", call.req_to_token, batch, ("pages",), _INDEX_DTYPES, device, ANY_INTEGER)
    check_rows("b_seq_len", call.b_seq_len, batch, (), _INDEX_DTYPES, device, ANY_INTEGER)
    check_integer("num_kv_splits", call.num_kv_splits, least=1)
    check_rows("attn_logits", call.attn_logits, batch, (heads, call.num_kv_splits, value_size + 1), FLOATS, device)


def _checked_window(call: PagedForward) -> int:
    """0 for none."""
    window = 0 if call.sliding_window is None else call.sliding_window
    check_integer("sliding_window", window)
    window, capacity = max(window, 0), call.req_to_token.shape[1] * call.page_size
    batch, most_seen = call.q.shape[0], min(window, capacity) if window else capacity
    if batch * most_seen > _MOST_LISTED_TOKENS:
        got = f"{batch} and {most_seen}"
        raise UnsupportedError(f"q's rows times the tokens in a row of req_to_token must be at most 2**28, got {got}")
    return window


def _checked_scale(name: str, scale: AnyTensor, cache: AnyTensor) -> AnyTensor:
    if scale is None:
        return None
    if not is_tensor(scale):
        raise UnsupportedTypeError(f"{name} must be a tensor or None, got {scale!r}")
    _, factor = checked_scale(name, scale, cache.device)
    return factor if cache.dtype in FP8_FORMATS else None
