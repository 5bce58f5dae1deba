"""A call of `flash_attn_with_kvcache`, and its checks."""

from typing import NamedTuple

import torch

from .._runtime import ANY_FLOAT, AnyTensor, Operand, UnsupportedError, check_integer, check_tensor, checked_flag
from ..decode.operands import check_heads, checked_scoring
from ..limits import FLOATS, MOST_TOKENS, SINK_DTYPES


class Paged(NamedTuple):
    q: AnyTensor
    k_cache: AnyTensor
    v_cache: AnyTensor
    k: AnyTensor
    v: AnyTensor
    cache_seqlens: AnyTensor
    block_table: AnyTensor
    softmax_scale: float | None
    causal: bool
    left: int
    right: int
    softcap: float
    s_aux: AnyTensor
    return_softmax_lse: bool

    @property
    def capacity(self) -> int:
        """The tokens that a row of the block table has room for."""
        return self.block_table.shape[1] * self.k_cache.shape[1]


def checked(call: Paged) -> Paged:
    """With its numbers and flags in the types of the registered ops."""
    q, k_cache, v_cache, k, v, cache_seqlens, block_table = call[:7]
    check_tensor("q", q, ("batch", "queries", "heads", "d"), FLOATS)
    batch, queries, heads, head_size = q.shape
    dtypes, device = (q.dtype,), q.device
    check_tensor("k_cache", k_cache, ("pages", "page_size", "kv_heads", head_size), dtypes, device, ANY_FLOAT)
    pages, page_size, kv_heads, _ = k_cache.shape
    check_tensor("v_cache", v_cache, (pages, page_size, kv_heads, "d_v"), dtypes, device)
    check_heads(heads, kv_heads, head_size, v_cache.shape[3], "k_cache", "v_cache")
    check_pools(k_cache, v_cache, "k_cache", "v_cache")
    if k is not None or v is not None:
        check_tensor("k", k, (batch, "new", kv_heads, head_size), dtypes, device)
        check_tensor("v", v, (batch, k.shape[1], kv_heads, v_cache.shape[3]), dtypes, device)
    check_tensor("cache_seqlens", cache_seqlens, (batch,), (torch.int32,), device)
    check_tensor("block_table", block_table, (batch, "pages"), (torch.int32,), device)
    if batch * queries * call.capacity > MOST_TOKENS:
        got = f"{batch * queries} and {call.capacity}"
        raise UnsupportedError(f"q's rows times the tokens in a row of block_table must be below 2**31, got {got}")
    check_integer("window_size[0]", call.left, least=-1)
    check_integer("window_size[1]", call.right, least=-1)
    if call.s_aux is not None:
        check_tensor("s_aux", call.s_aux, (heads,), SINK_DTYPES, device)
    scale, cap = checked_scoring("softmax_scale", call.softmax_scale, "softcap", call.softcap, head_size)
    causal, returns = checked_flag("causal", call.causal), checked_flag("return_softmax_lse", call.return_softmax_lse)
    window = int(call.left), int(call.right)
    return Paged(
        q, k_cache, v_cache, k, v, cache_seqlens, block_table, scale, causal, *window, cap, call.s_aux, returns
    )


def slot_layout(cache: AnyTensor) -> tuple[int, int]:
    """The stride of a slot, and the slots from one page to the next, when the cache is seen as one pool."""
    pages, page_size = cache.shape[:2]
    stride = cache.stride(1 if page_size > 1 else 0)
    return stride, cache.stride(0) // stride if pages > 1 and stride > 0 else page_size


def pool_of(cache: Operand) -> Operand:
    """[slots, kv_heads, d]. What lies between its pages is in no request."""
    (pages, page_size, *row), (stride, page_step) = cache.shape, slot_layout(cache)
    return cache.as_strided(((pages - 1) * page_step + page_size, *row), (stride, *cache.strides[2:]))


def check_pools(k_cache: AnyTensor, v_cache: AnyTensor, k_name: str, v_name: str) -> None:
    """One number must name a token's slot in both."""
    if k_cache.shape[0] == 0 or k_cache.shape[1] == 0:
        raise ValueError(f"{k_name} must have room for a token, got shape {list(k_cache.shape)}")
    _, page_step = slot_layout(k_cache)
    for cache in (k_cache, v_cache):
        stride, step = slot_layout(cache)
        if stride == 0 or step == 0 or step != page_step or (cache.shape[0] > 1 and cache.stride(0) != step * stride):
            got = f"strides {k_cache.stride()} and {v_cache.stride()}"
            raise UnsupportedError(
                f"{k_name} and {v_name} must have pages the same whole number of tokens apart, got {got}"
            )
