"""The launches of a persistent kernel and of its merge."""

from typing import Any, NamedTuple

import torch

from ..._runtime import Operand, Options, Plan, cdiv, unaligned, varying
from ...cache.formats import VALUE_DIM
from ..attention import DenseAttention, SparseAttention
from .merge import RUN_CHANNELS, merge_partials
from .pieces import most_pieces
from .records import Attention, scopes_of, steps_of, variant_of
from .results import PARTIAL_SIZE, PARTIAL_UNIT, Outputs
from .rounds import plan_rounds
from .schedule import (
    Division,
    Schedule,
    divide,
    divide_dense,
    divide_pieces,
    divide_uneven,
    divide_whole,
)
from .sources import Queries


class Kernel(NamedTuple):
    """A path's. Besides its own arguments it takes queries, scopes, descales, outputs, a schedule and the VARIANT."""

    function: Any
    options: Options
    arguments: dict[str, Any]
    awaits_rounds: bool = False  # in a round, it waits for the launch before, and so may start early


def launch_workers(plan: Plan, call: Attention, kernel: Kernel) -> None:
    batch, tokens, heads, _ = call.q.shape
    queries, workers = batch * tokens, max(plan.device.multiprocessors // cdiv(int(heads), 64), 1)
    scopes = scopes_of(call)
    if isinstance(call, DenseAttention):
        blocks, has_lengths = cdiv(call.longest, 64), True
    else:
        has_lengths = any(keys.lengths is not None for keys in call.scopes)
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
    size = cdiv(heads, 16) * PARTIAL_UNIT.value
    room, rounds = plan_rounds(plan, call, tokens, most, 4 * size)
    partials, is_arranged = lse.new_empty(room * size), bool(rounds[0][1].round)
    division = divide_pieces(queries, blocks, most, has_lengths or is_arranged, workers)
    if is_arranged and kernel.awaits_rounds:
        kernel = kernel._replace(options=kernel.options._replace(overlaps=True))
    for merges, pieces in rounds:
        schedule = Schedule(queries, division.share, division.overhead, merges, (pieces,))
        _launch(plan, call, kernel, scopes, division, schedule, partials)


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
    variant = variant_of(call, scopes, division.splits)
    sink = max_logits = out_stride = None
    descales = call.descales if isinstance(call, DenseAttention) else ()
    if isinstance(call, SparseAttention):
        sink, max_logits, out_stride = call.sink, call.max_logits, call.out_stride
    outputs = Outputs(
        call.out,
        lse,
        max_logits=lse if max_logits is None else max_logits,
        sink=unaligned(lse if sink is None else sink),
        has_sink=int(sink is not None),
        partials=partials,
        heads=heads,
        token_stride=() if out_stride is None else (steps_of(call.out, 0),),
    )
    plan.launch(
        kernel.function,
        (cdiv(heads, 64), workers),
        kernel.options,
        queries=varying(Queries(q, steps_of(q, 0), steps_of(q, 1), steps_of(q, 2), tokens, heads)),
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
        across, entries = (VALUE_DIM // (runs * RUN_CHANNELS.value), cdiv(heads, 16)), schedule.merges.shape[0]
        bounds = tuple(each.bounds for pieces in schedule.pieces for each in pieces.round)
        plan.launch(
            merge_partials,
            (*across, entries),
            Options(warps=4, overlaps=plan.device.overlaps),
            merges=schedule.merges,
            bounds=bounds,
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
