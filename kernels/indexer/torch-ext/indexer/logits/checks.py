"""Checks of the logits' inputs, on tensors or operands. The one-call functions share them, and allow 16 bits too."""

from collections.abc import Sequence
from typing import Any

import torch

from .._runtime import AnyTensor, Operand, UnsupportedError, check_strided, check_tensor, is_aligned, is_tensor

FP8 = (torch.float8_e4m3fn,)
FP8_OR_16_BITS = (*FP8, torch.bfloat16, torch.float16)
HEAD_SIZES = (32, 64, 128)
SCALE_BYTES = 4

_FLOAT32, _INT32 = (torch.float32,), (torch.int32,)


def _pair(name: str, value: Any, meaning: str) -> Sequence[Any]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        found = f"{len(value)} items" if isinstance(value, (tuple, list)) else type(value).__name__
        raise TypeError(f"{name} must be a pair, {meaning}, got {found}")
    return value


def keys_and_scales(kv: Any) -> Sequence[Any]:
    return _pair("kv", kv, "(keys, scales)")


def fp8_queries(q: Any) -> Any:
    codes, scales = _pair("q", q, "(queries, None)")
    if scales is not None:
        raise UnsupportedError(f"q[1] must be None, since FP4 queries are not supported, got {type(scales).__name__}")
    return codes


def _check_queries(q: AnyTensor, rows: Sequence[str], dtypes: Sequence[torch.dtype]) -> None:
    check_tensor("q", q, (*rows, "heads", "channels"), dtypes, lacking=(torch.float8_e4m3fnuz,))
    if q.shape[-1] not in HEAD_SIZES:
        raise UnsupportedError(f"q must have 32, 64 or 128 channels, got {q.shape[-1]}")
    if q.shape[-2] < 1:
        raise ValueError(f"q must have at least one head, got shape {list(q.shape)}")


def _check_weights(weights: AnyTensor, rows: Any, q: AnyTensor) -> None:
    check_strided("weights", weights, (rows, q.shape[-2]), _FLOAT32, q.device, lacking=(torch.bfloat16, torch.float16))


def check_lengths(name: str, lengths: AnyTensor, batch: Any, tokens: Any, device: torch.device | None) -> None:
    """One for each request, or for each of its queries."""
    check_strided(
        name, lengths, (batch,) if is_tensor(lengths) and lengths.ndim == 1 else (batch, tokens), _INT32, device
    )


def check_flat(
    q: AnyTensor,
    keys: AnyTensor,
    scales: AnyTensor | None,
    weights: AnyTensor,
    starts: AnyTensor,
    ends: AnyTensor,
    dtypes: Sequence[torch.dtype] = FP8,
) -> None:
    """16-bit keys have no scales."""
    _check_queries(q, ("rows",), dtypes)
    check_tensor("kv[0]", keys, ("keys", q.shape[2]), (q.dtype,), q.device)
    if q.dtype in FP8:
        check_strided("kv[1]", scales, (keys.shape[0],), _FLOAT32, q.device)
    elif scales is not None:
        raise ValueError(f"kv[1] must be None with {q.dtype} keys, got {type(scales).__name__}")
    _check_weights(weights, q.shape[0], q)
    check_strided("cu_seq_len_k_start", starts, (q.shape[0],), _INT32, q.device)
    check_strided("cu_seq_len_k_end", ends, (q.shape[0],), _INT32, q.device)


def check_paged(
    q: AnyTensor,
    kv_cache: AnyTensor,
    weights: AnyTensor,
    context_lens: AnyTensor,
    block_table: AnyTensor | None,
    dtypes: Sequence[torch.dtype] = FP8,
) -> None:
    """A 16-bit cache is [pages, page_size, channels]. Without a table, it has a page for each request."""
    _check_queries(q, ("batch", "tokens"), dtypes)
    batch, tokens, _, channels = q.shape
    pages = batch if block_table is None else "pages"
    if q.dtype in FP8:
        check_tensor("kv_cache", kv_cache, (pages, "page_size", 1, channels + SCALE_BYTES), (torch.uint8,), q.device)
        _check_pages(kv_cache)
    else:
        check_tensor("kv_cache", kv_cache, (pages, "page_size", channels), (q.dtype,), q.device)
    if kv_cache.shape[1] < 1:
        raise ValueError(f"kv_cache's pages must hold at least one key, got shape {list(kv_cache.shape)}")
    _check_weights(weights, batch * tokens, q)
    check_lengths("context_lens", context_lens, batch, tokens, q.device)
    if block_table is not None:
        check_strided("block_table", block_table, (batch, "pages"), _INT32, q.device)


def _check_pages(cache: AnyTensor) -> None:
    pages, page_size, _, key_bytes = cache.shape
    if pages == 0:
        return
    if (page_size > 1 and cache.stride(1) != key_bytes) or (pages > 1 and cache.stride(0) % SCALE_BYTES):
        raise ValueError(
            f"kv_cache's pages must each be contiguous, and a multiple of 4 bytes apart, got strides {cache.stride()}"
        )
    if isinstance(cache, Operand) and not is_aligned(cache, 0, SCALE_BYTES):
        past = (cache.buffer.misalignment + cache.offset) % SCALE_BYTES
        raise ValueError(f"kv_cache must start on a multiple of 4 bytes, got an address {past} past one")
