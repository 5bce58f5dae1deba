"""Storing results. Heads come as a column and channels as a row, and outputs are already normalised."""

import triton
import triton.language as tl

from .._runtime import address
from .arguments import Outputs, Partials
from .schedule import TILE_HEADS, Schedule, Segment, heads_of, tokens_of
from .scores import finite_shift, read_factor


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
) -> tl.tensor:
    """Apply the gate, the sink and the value scale; return the log-sum-exp to report."""
    if outputs.gate is not None:
        gates = address(outputs.gate, (request,)) + head.to(tl.int64) * VALUE_DIM + channel
        out = out / (1.0 + tl.exp(-tl.load(gates, real & (channel < VALUE_DIM), 0.0).to(tl.float32)))
        sink = tl.load(address(outputs.gate_sinks, (request,)) + head, real, float("-inf")).to(tl.float32)
    else:
        sink = tl.load(outputs.sinks + head, real & (outputs.has_sinks != 0), float("-inf")).to(tl.float32)
    # Without keys or a sink this is exp(-inf - 0): nothing is taken from an output of zeros.
    factor = outputs.v_scale * read_factor(outputs.v_factor) / (1.0 + tl.exp(sink - finite_shift(log)))
    tl.store(address(outputs.out, (request, head)) + channel, out * factor, real & (channel < VALUE_DIM))
    larger, smaller = tl.where(sink > log, sink, log), tl.minimum(sink, log)
    with_sink = larger + tl.log(1.0 + tl.exp(smaller - tl.where(tl.abs(larger) == float("inf"), 0.0, larger)))
    reported = tl.where(outputs.lse_counts_sink != 0, with_sink, log)
    if outputs.lse_out is not None:
        tl.store(address(outputs.lse_out, (request,)) + head, reported, real)
    return reported


@triton.jit
def forget_record(partials: Partials) -> None:
    tl.store(partials.records + tl.program_id(0) * TILE_HEADS + 2, 0)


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
) -> None:
    """`row` numbers the tile's heads."""
    _, first_head, heads = heads_of(segment.tile, group)
    head, real = first_head + row, row < heads
    inside = real & (channel < VALUE_DIM)
    own = tl.program_id(0) * TILE_HEADS
    if segment.anchor < 0:
        tl.store(partials.outputs + (own + row) * VALUE_DIM + channel, out, inside)
        tl.store(partials.logs + own + row, log, real)
    else:
        rest = segment.length - tokens_of(schedule, segment)[1]
        if rest == 0:
            log = store_output(outputs, segment.request, head, real, channel, out, log, VALUE_DIM)
        else:
            tl.store(address(outputs.logits, (segment.request, head)) + channel, out, inside)
            tl.store(partials.records + own, segment.request)
            tl.store(partials.records + own + 1, segment.tile)
            tl.store(partials.records + own + 2, ((rest - 1) // schedule.share + 1).to(tl.int32))
        logs = address(outputs.lse, (segment.request, head))
        for first in range(0, outputs.splits, channel.shape[1]):
            split = first + channel
            entries = tl.where(split == 0, log, float("-inf"))
            tl.store(logs + split.to(tl.int64) * outputs.split_stride, entries, real & (split < outputs.splits))
