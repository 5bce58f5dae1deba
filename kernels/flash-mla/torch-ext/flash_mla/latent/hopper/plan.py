"""The calls that the Hopper kernel takes, and the records that it reads.

No binary is specialised on an integer, or on the alignment of indices, lengths or the sink. Another tensor stands in
for each pointer that a call does not use, and is never accessed through it. Only the left padding, a separate RoPE
cache and the pieces are left out when absent, and so make variants: the loader has no registers to spare for them.
"""

from collections.abc import Sequence
from typing import Any

import torch

from ..._runtime import Device, Operand, Options, Plan, Strided, cdiv, is_aligned, unaligned, varying
from ...cache.formats import BARE_FORMATS, VALUE_DIM
from ..attention import DenseAttention, Keys, SparseAttention
from .dense_fp8 import plan as dense_fp8
from .kernel import latent_attention
from .merge import RUN_CHANNELS, merge_partials
from .pieces import most_pieces, rounds_of
from .protocol import LOADER_WARPS
from .queries import ELEMENTS, widen_queries
from .results import PARTIAL_SIZE, PARTIAL_UNIT, Outputs
from .schedule import Division, Pieces, Schedule, divide, divide_dense, divide_pieces, divide_uneven, divide_whole
from .softmax import scales_of
from .sources import ListedKeys, PagedKeys, Queries
from .variant import BY_ROW, BY_SLOT, BY_TABLE, Variant

Attention = SparseAttention | DenseAttention


def declines(call: Attention, device: Device) -> str | None:
    if isinstance(call, DenseAttention):
        if call.descales:  # q may be copied
            return None if _suits_few_rows(call) else _unreachable_cache("k_cache", call.cache, in_records=False)
        return unreachable(call.q, [("k_cache", call.cache)]) or _out_of_step(call.cache, call.rope_cache)
    if call.out_stride is not None and call.out_stride >= 2**34:
        return f"out's tokens lie {call.out_stride} elements apart, and must lie under 2**34"
    names = ("kv",) if call.is_prefill else ("k_cache", "extra_k_cache")
    caches = [(name, keys.cache) for name, keys in zip(names, call.scopes, strict=False)]
    return unreachable(call.q, caches) or _out_of_step(call.scopes[0].cache, call.scopes[0].rope_cache)


def _suits_few_rows(call: DenseAttention) -> bool:
    """Whether the kernel of `dense_fp8` takes it. Beyond one tile of rows, it would widen the keys again."""
    return bool(call.q.shape[2] <= dense_fp8.MOST_ROWS) and dense_fp8.declines(call) is None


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
    reasons = (_unreachable_cache(name, cache, in_records=cache.dtype == torch.uint8) for name, cache in caches)
    return next(filter(None, reasons), None)


def _unreachable_cache(name: str, cache: Operand, in_records: bool) -> str | None:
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


def _steps(x: Operand, dim: int) -> int:
    """A stride in 16 bytes."""
    return x.stride(dim) // (16 // x.element_size())


def build(plan: Plan, call: Attention) -> None:
    if call.q.numel() == 0:
        return
    if isinstance(call, DenseAttention) and call.descales:
        if _suits_few_rows(call):
            dense_fp8.build(plan, call)
            return
        call = call._replace(q=_widened(plan, call.q), format=BARE_FORMATS[call.format.head_dim])
    batch, tokens, heads, _ = call.q.shape
    queries, workers = batch * tokens, max(plan.device.multiprocessors // cdiv(int(heads), 64), 1)
    scopes: tuple[Any, ...]
    if isinstance(call, DenseAttention):
        scopes, blocks, has_lengths = (_paged(call),), cdiv(call.longest, 64), True
    else:
        scopes, has_lengths = tuple(map(_listed, call.scopes)), any(keys.lengths is not None for keys in call.scopes)
        blocks = sum(cdiv(keys.indices.shape[2], 64) for keys in call.scopes)
    if call.is_batch_invariant:
        _launch_in_pieces(plan, call, scopes, blocks, has_lengths, workers)
        return
    is_dense = isinstance(call, DenseAttention)
    division = divide_dense(queries, blocks, workers) if is_dense else divide(queries, blocks, has_lengths, workers)
    partials = merges = call.lse
    if division.splits:
        partials = call.lse.new_empty(2 * cdiv(heads, 64) * PARTIAL_SIZE.value * division.workers)
        merges = call.lse.new_empty(min(queries, division.workers), 3, dtype=torch.int32)
    _launch(plan, call, scopes, division, Schedule(queries, division.share, division.overhead, merges), partials)


def _widened(plan: Plan, q: Operand) -> Operand:
    widened, (batch, kv_heads, rows, head_dim) = q.new_empty(q.shape, dtype=torch.float16), q.shape
    plan.launch(
        widen_queries,
        (cdiv(q.numel(), ELEMENTS.value),),
        Options(),
        codes=Strided.of_rows(q),
        widened=widened,
        kv_heads=kv_heads,
        rows=rows,
        lines=batch * kv_heads * rows,
        HEAD_DIM=head_dim,
    )
    return widened


def _launch_in_pieces(
    plan: Plan, call: Attention, scopes: tuple[Any, ...], blocks: int, has_lengths: bool, workers: int
) -> None:
    (batch, tokens, heads, _), lse, is_dense = call.q.shape, call.lse, isinstance(call, DenseAttention)
    queries, most = batch * tokens, most_pieces(blocks, workers // tokens if is_dense else workers)
    if most == 1:
        division = divide_uneven(queries, blocks, workers) if is_dense else divide_whole(queries, workers)
        _launch(plan, call, scopes, division, Schedule(queries, 0, 0, lse), lse)
        return
    size = most * cdiv(heads, 16) * PARTIAL_UNIT.value
    rounds = rounds_of(queries, 4 * size, plan.device)
    partials, merges = lse.new_empty(rounds[0][1] * size), lse.new_empty(rounds[0][1], 3, dtype=torch.int32)
    for start, stop in rounds:
        division = divide_pieces(stop - start, blocks, most, has_lengths, workers)
        schedule = Schedule(stop, division.share, division.overhead, merges[: stop - start], (Pieces(start, most),))
        _launch(plan, call, scopes, division, schedule, partials)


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
    plan: Plan, call: Attention, scopes: tuple[Any, ...], division: Division, schedule: Schedule, partials: Operand
) -> None:
    q, lse, workers = call.q, call.lse, division.workers
    _, tokens, heads, _ = q.shape
    key_format = call.format._replace(rope_start=0) if scopes[0].rope_cache else call.format
    variant = Variant(
        key_format, BY_TABLE.value, key_format.head_dim > VALUE_DIM, division.splits, False, key_format, False
    )
    sink = max_logits = out_stride = None
    descales = call.descales if isinstance(call, DenseAttention) else ()
    if isinstance(call, SparseAttention):
        sink, max_logits, out_stride = call.sink, call.max_logits, call.out_stride
        variant = variant._replace(
            lookup=(BY_ROW if call.is_prefill else BY_SLOT).value,
            in_base_2=call.in_base_2,
            extra_format=call.extra_format,
            mixes=call.extra_format != call.format,
        )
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
        (cdiv(heads, 64), workers),
        Options(warps=LOADER_WARPS.value, registers=128, overlaps=bool(descales)),
        queries=varying(Queries(q, _steps(q, 0), _steps(q, 1), _steps(q, 2), tokens, heads)),
        scopes=varying(scopes),
        scales=scales_of(call.scale),
        descales=tuple(map(unaligned, descales)),
        outputs=varying(outputs),
        schedule=varying(schedule),
        VARIANT=variant,
    )
    if division.splits:
        if schedule.pieces:  # this decides the order of the sum, so it must not follow the batch
            parts = 8 if isinstance(call, DenseAttention) else 4
        else:
            parts = 16 if workers > 4 * schedule.queries else 4
        runs = 16 // parts  # a thread has 16 loads in flight
        plan.launch(
            merge_partials,
            (VALUE_DIM // (runs * RUN_CHANNELS.value), cdiv(heads, 16), schedule.merges.shape[0]),
            Options(warps=4, overlaps=True),
            merges=schedule.merges,
            outputs=varying(outputs),
            workers=varying(workers),
            even_parts=varying(division.parts),
            HAS_MAX_LOGITS=max_logits is not None,
            IN_BASE_2=variant.in_base_2,
            IN_PIECES=bool(schedule.pieces),
            PARTS=parts,
            RUNS=runs,
        )
