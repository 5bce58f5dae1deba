"""Which tensors the kernels can copy from."""

from collections.abc import Sequence

import torch

from ..._runtime import Operand, is_aligned
from ..attention import DenseAttention, SparseAttention


def out_of_reach(call: SparseAttention | DenseAttention) -> str | None:
    if isinstance(call, DenseAttention):
        reason = unreachable(call.q, []) or unreachable_cache("k_cache", call.cache, in_records=False)
        return reason or _out_of_step(call.cache, call.rope_cache)
    if call.out_stride is not None and call.out_stride >= 2**34:
        return f"out's tokens lie {call.out_stride} elements apart, and must lie under 2**34"
    names = ("kv",) if call.is_prefill else ("k_cache", "extra_k_cache")
    caches = [(name, keys.cache) for name, keys in zip(names, call.scopes, strict=False)]
    return unreachable(call.q, caches) or _out_of_step(call.scopes[0].cache, call.scopes[0].rope_cache)


def _out_of_step(cache: Operand, rope_cache: Operand | None) -> str | None:
    """Hopper's loader has registers for one offset a key, from which it must find both parts."""
    if rope_cache is None:
        return None
    if not is_aligned(rope_cache):
        return "k_rope_cache's address or one of its strides is not a multiple of 16 bytes"
    if any(cache.stride(dim) != 8 * rope_cache.stride(dim) and cache.shape[dim] > 1 for dim in range(3)):
        return "k_rope_cache's strides are not an eighth of k_cache's, as they are when both are contiguous"
    return None


def unreachable(q: Operand, caches: Sequence[tuple[str, Operand]]) -> str | None:
    """Why their rows cannot be copied 16 bytes at a time, from 32-bit offsets in that unit."""
    if not is_aligned(q):
        return "q's address or one of its strides is not a multiple of 16 bytes"
    if (span := _span(q, -2)) >= 2**35:
        return f"a token's heads in q span {span} bytes, and must span under 32 GiB"
    reasons = (unreachable_cache(name, cache, in_records=cache.dtype == torch.uint8) for name, cache in caches)
    return next(filter(None, reasons), None)


def unreachable_cache(name: str, cache: Operand, in_records: bool) -> str | None:
    """A quantised format's records lie where it says, whatever the strides within a page."""
    if not is_aligned(cache, 1 if in_records else None):
        return f"{name}'s address or one of its strides is not a multiple of 16 bytes"
    if (span := _span(cache, 0) if in_records else _last_row(cache) + 16) >= 2**36:
        return f"{name} spans {span} bytes, and must span under 64 GiB"
    # Scales that lie apart are up to a page beyond their row, counted in 8 bytes.
    if in_records and cache.shape[1] >= 2**25:
        return f"{name}'s pages have {cache.shape[1]} rows, and must have under 2**25"
    return None


def _span(x: Operand, dim: int) -> int:
    return x.shape[dim] * x.stride(dim) * x.element_size()


def _last_row(x: Operand) -> int:
    """Its offset in bytes."""
    steps = zip(x.shape[:-1], x.stride(), strict=False)
    return sum((size - 1) * stride for size, stride in steps if size != 1) * x.element_size()
