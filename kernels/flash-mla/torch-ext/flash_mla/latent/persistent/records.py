"""What a persistent kernel is told of a call's keys.

No binary is specialised on an integer, or on the alignment of indices or lengths. Another tensor stands in for each
pointer that a call does not use, and is never accessed through it. Only the left padding and a separate RoPE cache are
left out when absent, and so make variants: no registers can be spared for them.
"""

from typing import Any

from ..._runtime import Operand, unaligned
from ...cache.formats import VALUE_DIM
from ..attention import DenseAttention, Keys, SparseAttention
from .sources import ListedKeys, PagedKeys
from .variant import BY_ROW, BY_SLOT, BY_TABLE, Variant

Attention = SparseAttention | DenseAttention


def steps_of(x: Operand, dim: int) -> int:
    """A stride in 16 bytes."""
    return x.stride(dim) // (16 // x.element_size())


def scopes_of(call: Attention) -> tuple[Any, ...]:
    return (_paged(call),) if isinstance(call, DenseAttention) else tuple(map(_listed, call.scopes))


def variant_of(call: Attention, scopes: tuple[Any, ...], splits: bool) -> Variant:
    key_format = call.format._replace(rope_start=0) if scopes[0].rope_cache else call.format
    variant = Variant(key_format, BY_TABLE.value, key_format.head_dim > VALUE_DIM, splits, False, key_format, False)
    if isinstance(call, DenseAttention):
        return variant
    return variant._replace(
        lookup=(BY_ROW if call.is_prefill else BY_SLOT).value,
        in_base_2=call.in_base_2,
        extra_format=call.extra_format,
        mixes=call.extra_format != call.format,
    )


def _if_given(x: Operand | None) -> tuple[Operand, ...]:
    """Triton 3.6 cannot pass on a None that lies in a tuple of records."""
    return () if x is None else (x,)


def _listed(keys: Keys) -> ListedKeys:
    cache, indices, lengths, rope_cache = keys
    pages, page_size = cache.shape[:2]
    return ListedKeys(
        cache,
        page_stride=steps_of(cache, 0),
        row_stride=steps_of(cache, 1),
        page_size=page_size,
        capacity=min(pages * page_size, 2**31 - 1),
        indices=unaligned(indices),
        batch_stride=indices.stride(0),
        token_stride=indices.stride(1),
        topk=indices.shape[2],
        lengths=unaligned(indices if lengths is None else lengths),
        has_lengths=int(lengths is not None),
        rope_cache=_if_given(rope_cache),
    )


def _paged(call: DenseAttention) -> PagedKeys:
    cache = call.cache
    return PagedKeys(
        cache,
        page_stride=steps_of(cache, 0),
        row_stride=steps_of(cache, 1),
        head_stride=steps_of(cache, 2),
        page_size=cache.shape[1],
        pages=cache.shape[0],
        table=unaligned(call.table),
        table_stride=call.table.stride(0),
        lengths=unaligned(call.lengths),
        longest=call.longest,
        causal_tokens=call.causal_tokens,
        group=call.q.shape[2] // call.causal_tokens,
        leftpad=tuple(map(unaligned, _if_given(call.leftpad))),
        rope_cache=_if_given(call.rope_cache),
    )
