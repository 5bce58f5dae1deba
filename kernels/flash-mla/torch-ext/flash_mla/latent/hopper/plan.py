"""The calls that the Hopper kernel takes, and the records that it reads.

No binary is specialised on an integer, or on the alignment of indices, lengths or the sink. Another tensor stands in
for each pointer that a call does not use, and is never accessed through it. Only the left padding and a separate RoPE
cache are left out when absent, and so make variants: the loader has no registers to spare for them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime import Device, Operand, Options, Plan, cdiv, is_aligned, unaligned, varying
from ...cache.formats import VALUE_DIM
from ..attention import DenseAttention, Keys, SparseAttention
from .dense_fp8 import plan as dense_fp8
from .kernel import latent_attention
from .merge import RUN_CHANNELS, merge_partials
from .protocol import LOADER_WARPS
from .results import PARTIAL_SIZE, Outputs
from .schedule import Division, Schedule, divide, divide_dense, divide_whole
from .sources import ListedKeys, PagedKeys, Queries
from .variant import BY_ROW, BY_SLOT, BY_TABLE, Variant

Attention = SparseAttention | DenseAttention


def declines(call: Attention, device: Device) -> str | None:
    if isinstance(call, DenseAttention):
        if call.descales:
            return dense_fp8.declines(call)
        return unreachable(call.q, [("k_cache", call.cache)]) or _out_of_step(call.cache, call.rope_cache)
    if call.out_stride is not None and call.out_stride >= 2**34:
        return f"out's tokens lie {call.out_stride} elements apart, and must lie under 2**34"
    names = ("kv",) if call.is_prefill else ("k_cache", "extra_k_cache")
    caches = [(name, keys.cache) for name, keys in zip(names, call.scopes, strict=False)]
    return unreachable(call.q, caches) or _out_of_step(call.scopes[0].cache, call.scopes[0].rope_cache)


def _out_of_step(cache: Operand, rope_cache: Operand | None) -> str | None:
    """The loader has registers for one offset a key, from which it must find both parts."""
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
    for name, cache in caches:
        is_fp8 = cache.dtype == torch.uint8
        if not is_aligned(cache, 1 if is_fp8 else None):
            return f"{name}'s address or one of its strides is not a multiple of 16 bytes"
        if (span := _span(cache, 0) if is_fp8 else _last_row(cache) + 16) >= 2**36:
            return f"{name} spans {span} bytes, and must span under 64 GiB"
        # Scales that lie apart are up to a page beyond their row, counted in 8 bytes.
        if is_fp8 and cache.shape[1] >= 2**25:
            return f"{name}'s pages have {cache.shape[1]} rows, and must have under 2**25"
    return None


def _span(x: Operand, dim: int) -> int:
    return x.shape[dim] * x.stride(dim) * x.element_size()


def _last_row(x: Operand) -> int:
    """Its offset in bytes."""
    steps = zip(x.shape[:-1], x.stride(), strict=False)
    return sum((size - 1) * stride for size, stride in steps if size != 1) * x.element_size()


def _steps(x: Operand, dim: int) -> int:
    """A stride in 16 bytes."""
    return x.stride(dim) // (16 // x.element_size())


def build(plan: Plan, call: Attention) -> None:
    if call.q.numel() == 0:
        return
    if isinstance(call, DenseAttention) and call.descales:
        dense_fp8.build(plan, call)
        return
    batch, tokens, heads, _ = call.q.shape
    queries, workers = batch * tokens, max(plan.device.multiprocessors // cdiv(int(heads), 64), 1)
    if isinstance(call, DenseAttention):
        division = divide_dense(queries, cdiv(call.longest, 64), workers, call.may_split)
        _launch(plan, call, (_paged(call),), BY_TABLE.value, division, None, None)
        return
    division = divide_whole(queries, workers)
    if call.may_split:
        blocks = sum(cdiv(keys.indices.shape[2], 64) for keys in call.scopes)
        division = divide(queries, blocks, any(keys.lengths is not None for keys in call.scopes), workers)
    lookup = BY_ROW if call.is_prefill else BY_SLOT
    _launch(plan, call, tuple(map(_listed, call.scopes)), lookup.value, division, call.sink, call.max_logits)


def _if_given(x: Operand | None) -> tuple[Operand, ...]:
    """Triton 3.6 cannot pass on a None that lies in a tuple of records."""
    return () if x is None else (x,)


def _listed(keys: Keys) -> ListedKeys:
    cache, indices, lengths, rope_cache = keys
    pages, page_size = cache.shape[:2]
    return ListedKeys(
        cache,
        page_stride=_steps(cache, 0),
        row_stride=_steps(cache, 1),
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
        page_stride=_steps(cache, 0),
        row_stride=_steps(cache, 1),
        head_stride=_steps(cache, 2),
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


def _launch(
    plan: Plan,
    call: Attention,
    scopes: tuple[Any, ...],
    lookup: int,
    division: Division,
    sink: Operand | None,
    max_logits: Operand | None,
) -> None:
    q, lse, workers = call.q, call.lse, division.workers
    batch, tokens, heads, _ = q.shape
    queries, head_tiles = batch * tokens, cdiv(heads, 64)
    key_format = call.format._replace(rope_start=0) if scopes[0].rope_cache else call.format
    in_base_2, out_stride, mixes, extra_format = False, None, False, key_format
    if isinstance(call, SparseAttention):
        in_base_2, out_stride, extra_format = call.in_base_2, call.out_stride, call.extra_format
        mixes = extra_format != call.format
    partials = merges = lse
    if division.splits:
        partials = lse.new_empty(2 * head_tiles * PARTIAL_SIZE.value * workers)
        merges = lse.new_empty(min(queries, workers), 3, dtype=torch.int32)
    outputs = Outputs(
        call.out,
        lse,
        max_logits=lse if max_logits is None else max_logits,
        sink=unaligned(lse if sink is None else sink),
        has_sink=int(sink is not None),
        partials=partials,
        heads=heads,
        token_stride=() if out_stride is None else (_steps(call.out, 0),),
    )
    plan.launch(
        latent_attention,
        (head_tiles, workers),
        Options(warps=LOADER_WARPS.value, registers=128),
        queries=varying(Queries(q, _steps(q, 0), _steps(q, 1), _steps(q, 2), tokens, heads)),
        scopes=varying(scopes),
        scale=call.scale,
        outputs=varying(outputs),
        schedule=varying(Schedule(queries, division.share, division.overhead, merges)),
        VARIANT=Variant(
            key_format, lookup, key_format.head_dim > VALUE_DIM, division.splits, in_base_2, extra_format, mixes
        ),
    )
    if division.splits:
        # Either way a thread has 16 loads in flight.
        parts, runs = (16, 1) if workers > 4 * queries else (4, 4)
        plan.launch(
            merge_partials,
            (VALUE_DIM // (runs * RUN_CHANNELS.value), cdiv(heads, 16), merges.shape[0]),
            Options(warps=4, overlaps=True),
            merges=merges,
            outputs=varying(outputs),
            workers=varying(workers),
            HAS_MAX_LOGITS=max_logits is not None,
            IN_BASE_2=in_base_2,
            PARTS=parts,
            RUNS=runs,
        )
