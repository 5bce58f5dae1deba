"""Storing results. Heads lie along one axis and channels along the other, and outputs are already normalised."""

import triton
import triton.language as tl

from .._runtime import address
from .arguments import Outputs, Partials
from .schedule import Schedule, Segment, Work, heads_of
from .scores import finite_shift, read_factor


@triton.jit
def write_rows(rows: tl.tensor, real: tl.tensor, channel: tl.tensor, out: tl.tensor, VALUE_DIM: tl.constexpr) -> None:
    tl.store(rows + channel, out, real & (channel < VALUE_DIM))


@triton.jit
def store_output(
    outputs: Outputs,
    request: tl.tensor,
    head: tl.tensor,
    real: tl.tensor,
    channel: tl.tensor,
    out: tl.tensor,
    log: tl.tensor,
    VALUE_DIM: tl.constexpr,
    WRITE: tl.constexpr,
) -> tl.tensor:
    """Apply the gate, the sink and the value scale; return the log-sum-exp to report. WRITE is like `write_rows`."""
    factor = tl.where(real, outputs.v_scale * read_factor(outputs.v_factor), 0.0)
    if outputs.gate is not None:
        gates = address(outputs.gate, (request,)) + head.to(tl.int64) * VALUE_DIM + channel
        out = out / (1.0 + tl.exp(-tl.load(gates, real & (channel < VALUE_DIM), 0.0).to(tl.float32)))
        sinks = address(outputs.gate_sinks, (request,))
    else:
        sinks = outputs.sinks
    reported = log
    if outputs.gate is not None or outputs.has_sinks != 0:
        sink = tl.load(sinks + head, real, float("-inf")).to(tl.float32)
        # Without keys, a sink of -inf makes this exp(-inf - 0): nothing is taken from an output of zeros.
        factor /= 1.0 + tl.exp(sink - finite_shift(log))
        larger, smaller = tl.where(sink > log, sink, log), tl.minimum(sink, log)
        with_sink = larger + tl.log(1.0 + tl.exp(smaller - tl.where(tl.abs(larger) == float("inf"), 0.0, larger)))
        reported = tl.where(outputs.lse_counts_sink != 0, with_sink, log)
    WRITE(address(outputs.out, (request, head)), real, channel, out * factor, VALUE_DIM)
    if outputs.lse_out is not None:
        tl.store(address(outputs.lse_out, (request,)) + head, reported, real)
    return reported


@triton.jit
def _record_of(partials: Partials, work: Work) -> tl.tensor:
    return partials.records + tl.program_id(0) * work.tile_heads


@triton.jit
def forget_record(partials: Partials, work: Work) -> None:
    if work.chunks is None:
        tl.store(_record_of(partials, work), 0, work.are_few == 0)


@triton.jit
def _store_record(partials: Partials, schedule: Schedule, segment: Segment, row: tl.tensor, log: tl.tensor) -> None:
    """Of a request that its owner did not finish: how many programs follow, its number and its tile.

    With few requests the merge needs none of those, but several of its programs may share a head. One of them replaces
    the log in `attn_lse`, so the record is then a copy of that for the others.
    """
    work = schedule.work
    record = _record_of(partials, work)
    if work.are_few != 0:
        tl.store(record + row, log.to(tl.int32, bitcast=True), row < work.tile_heads)
    else:
        tl.store(record, ((segment.length - segment.last - 1) // schedule.share + 1).to(tl.int32))
        tl.store(record + 1, segment.request)
        tl.store(record + 2, segment.tile)


@triton.jit
def store_chunk(
    outputs: Outputs,
    place: tl.tuple,
    split: tl.tensor,
    real: tl.tensor,
    channel: tl.tensor,
    out: tl.tensor,
    log: tl.tensor,
    VALUE_DIM: tl.constexpr,
) -> None:
    """`place` is a row of `attn_logits`, and the heads."""
    steps = split.to(tl.int64) * outputs.split_stride
    tl.store(address(outputs.logits, place) + steps * VALUE_DIM + channel, out, real & (channel < VALUE_DIM))
    tl.store(address(outputs.lse, place) + steps, log, real)


@triton.jit
def store_segment(
    outputs: Outputs,
    partials: Partials,
    schedule: Schedule,
    segment: Segment,
    group: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    out: tl.tensor,
    log: tl.tensor,
    VALUE_DIM: tl.constexpr,
    WRITE: tl.constexpr,
) -> None:
    """`row` numbers the tile's heads."""
    work, request = schedule.work, segment.request
    _, first_head, heads = heads_of(segment.tile, group, work.tile_heads)
    head, real = first_head + row, row < heads
    if work.chunks is not None:
        # No caller sees the chunks of batch invariance, so a request that has only one skips the merge.
        if work.counts is None and segment.last - segment.first == segment.length:
            store_output(outputs, request, head, real, channel, out, log, VALUE_DIM, WRITE)
        else:
            exists = real & (segment.length > 0)
            store_chunk(outputs, (segment.row, head), segment.split, exists, channel, out, log, VALUE_DIM)
    elif segment.anchor < 0:
        own = tl.program_id(0) * work.tile_heads + row
        tl.store(partials.outputs + own * VALUE_DIM + channel, out, real & (channel < VALUE_DIM))
        tl.store(partials.logs + own, log, real)
    else:
        if segment.last == segment.length:
            log = store_output(outputs, request, head, real, channel, out, log, VALUE_DIM, WRITE)
        else:
            tl.store(address(outputs.logits, (request, head)) + channel, out, real & (channel < VALUE_DIM))
            _store_record(partials, schedule, segment, row, log)
        logs = address(outputs.lse, (request, head))
        tl.store(logs, log, real)
        _hide_later_splits(outputs, logs, real, channel)


@triton.jit
def _hide_later_splits(outputs: Outputs, logs: tl.tensor, real: tl.tensor, channel: tl.tensor) -> None:
    """Only the first channels take a split each, so that wide values do not multiply the code."""
    for first in range(1, outputs.splits, 16):
        split = first + channel
        hidden = real & (channel < 16) & (split < outputs.splits)
        tl.store(logs + split.to(tl.int64) * outputs.split_stride, float("-inf"), hidden)
