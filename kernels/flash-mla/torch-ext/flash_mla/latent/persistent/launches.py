"""The launches of a persistent kernel and of its merge, and the records that they read.

No binary is specialised on an integer, or on the alignment of indices, lengths or the sink. Another tensor stands in
for each pointer that a call does not use, and is never accessed through it. Only the left padding, a separate RoPE
cache and the pieces are left out when absent, and so make variants: no registers can be spared for them.
"""

from typing import Any, NamedTuple

import torch

from ..._runtime import Operand, Options, Plan, cdiv, unaligned, varying
from ...cache.formats import VALUE_DIM
from ..attention import DenseAttention, Keys, SparseAttention
from .merge import RUN_CHANNELS, merge_partials
from .pieces import most_pieces, rounds_of
from .results import PARTIAL_SIZE, PARTIAL_UNIT, Outputs
from .schedule import Division, Pieces, Schedule, divide, divide_dense, divide_pieces, divide_uneven, divide_whole
from .sources import ListedKeys, PagedKeys, Queries
from .variant import BY_ROW, BY_SLOT, BY_TABLE, Variant

Attention = SparseAttention | DenseAttention


class Kernel(NamedTuple):
    """A path's. Besides its own arguments it takes queries, scopes, descales, outputs, a schedule and the VARIANT."""

    function: Any
    options: Options
    arguments: dict[str, Any]


def _steps(x: Operand, dim: int) -> int:
    """A stride in 16 bytes."""
    return x.stride(dim) // (16 // x.element_size())


def launch_workers(plan: Plan, call: Attention, kernel: Kernel) -> None:
    batch, tokens, heads, _ = call.q.shape
    queries, workers = batch * tokens, max(plan.device.multiprocessors // cdiv(int(heads), 64), 1)
    scopes: tuple[Any, ...]
    if isinstance(call, DenseAttention):
        scopes, blocks, has_lengths = (_paged(call),), cdiv(call.longest, 64), True
    else:
        scopes, has_lengths = tuple(map(_listed, call.scopes)), any(keys.lengths is not None for keys in call.scopes)
        blocks = sum(cdiv(keys.indices.shape[2], 64) for keys in call.scopes)
    if call.is_batch_invariant:
        _launch_in_pieces(plan, call, kernel, scopes, blocks, has_lengths, workers)
        return
    is_dense = isinstance(call, DenseAttention)
    division = divide_dense(queries, blocks, workers) if is_dense else divide(queries, blocks, has_lengths, workers)
    partials = merges = call.lse
    if division.splits:
        partials = call.lse.new_empty(2 * cdiv(heads, 64) * PARTIAL_SIZE.value * division.workers)
        merges = call.lse.new_empty(min(queries, division.workers), 3, dtype=torch.int32)
    schedule = Schedule(queries, division.share, division.overhead, merges)
    _launch(plan, call, kernel, scopes, division, schedule, partials)


def _launch_in_pieces(
    plan: Plan, call: Attention, kernel: Kernel, scopes: tuple[Any, ...], blocks: int, has_lengths: bool, workers: int
) -> None:
    (batch, tokens, heads, _), lse, is_dense = call.q.shape, call.lse, isinstance(call, DenseAttention)
    queries, most = batch * tokens, most_pieces(blocks, workers // tokens if is_dense else workers)
    if most == 1:
        division = divide_uneven(queries, blocks, workers) if is_dense else divide_whole(queries, workers)
        _launch(plan, call, kernel, scopes, division, Schedule(queries, 0, 0, lse), lse)
        return
    size = most * cdiv(heads, 16) * PARTIAL_UNIT.value
    rounds = rounds_of(queries, 4 * size, plan.device)
    partials, merges = lse.new_empty(rounds[0][1] * size), lse.new_empty(rounds[0][1], 3, dtype=torch.int32)
    for start, stop in rounds:
        division = divide_pieces(stop - start, blocks, most, has_lengths, workers)
        schedule = Schedule(stop, division.share, division.overhead, merges[: stop - start], (Pieces(start, most),))
        _launch(plan, call, kernel, scopes, division, schedule, partials)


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
    kernel: Kernel,
    scopes: tuple[Any, ...],
    division: Division,
    schedule: Schedule,
    partials: Operand,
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
        kernel.function,
        (cdiv(heads, 64), workers),
        kernel.options,
        queries=varying(Queries(q, _steps(q, 0), _steps(q, 1), _steps(q, 2), tokens, heads)),
        scopes=varying(scopes),
        descales=tuple(map(unaligned, descales)),
        outputs=varying(outputs),
        schedule=varying(schedule),
        VARIANT=variant,
        **kernel.arguments,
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
            Options(warps=4, overlaps=plan.device.overlaps),
            merges=schedule.merges,
            outputs=varying(outputs),
            workers=varying(workers),
            even_parts=varying(division.parts),
            HAS_MAX_LOGITS=max_logits is not None,
            IN_BASE_2=variant.in_base_2,
            IN_PIECES=bool(schedule.pieces),
            PARTS=parts,
            RUNS=runs,
            OVERLAPS=plan.device.overlaps,
        )
