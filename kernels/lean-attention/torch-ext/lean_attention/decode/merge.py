"""Merging heads' partial results, always in the same order. Each path's kernels choose the shapes, as `Lanes`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import address
from .arguments import Outputs, Partials
from .results import store_output, write_rows
from .schedule import Work, chunk_tokens, heads_of, length_of, read_bounds, row_of_chunks
from .scores import LOG2E, finite_shift


class Lanes(NamedTuple):
    """What a program takes. Each counts along an axis of its own, and parts along the first."""

    row: Any  # heads
    channel: Any
    steps: Any  # the parts of one step, for each of a few rising sizes


class Parts(NamedTuple):
    """Part 0 has pointers of its own. Part i's log is i strides from `logs`, and its output Dv times as far."""

    first_out: Any
    first_log: Any
    outs: Any
    logs: Any
    count: Any


@triton.jit
def _merge_in_steps(parts: Parts, stride: tl.tensor, ahead: tl.tensor, channel: tl.tensor, DIM: tl.constexpr) -> Any:
    top = tl.load(parts.first_log, parts.count > 0, float("-inf"))
    total = tl.where(top == float("-inf"), 0.0, 1.0)
    merged = tl.load(parts.first_out + channel, (parts.count > 0) & (channel < DIM), 0.0)
    for start in range(1, parts.count, ahead.shape[0]):
        steps, present = (ahead.to(tl.int64) + start) * stride, ahead < parts.count - start
        out = tl.load(parts.outs + steps * DIM + channel, present & (channel < DIM), 0.0)
        log = tl.load(parts.logs + steps, present, float("-inf"))
        new_top = tl.maximum(top, tl.max(log, 0, keep_dims=True))
        shift = finite_shift(new_top)
        decay, weights = tl.exp2((top - shift) * LOG2E), tl.exp2((log - shift) * LOG2E)
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        merged = merged * decay + tl.sum(out * weights, 0, keep_dims=True)
        top = new_top
    total = tl.where(total == 0.0, 1.0, total)
    return merged * (1.0 / total), top + tl.log(total)


@triton.jit
def _merge(parts: Parts, stride: tl.tensor, lanes: Lanes, DIM: tl.constexpr, SIZE: tl.constexpr = 0) -> Any:
    """A merge's time is mostly that of its instructions, so it takes the smallest step of which two are enough."""
    if len(lanes.steps) == SIZE + 1 or parts.count <= 1 + 2 * lanes.steps[SIZE].shape[0]:
        out, log = _merge_in_steps(parts, stride, lanes.steps[SIZE], lanes.channel, DIM)
    else:
        out, log = _merge(parts, stride, lanes, DIM, SIZE + 1)
    return out, log


@triton.jit
def merge_followers(
    outputs: Outputs,
    partials: Partials,
    request: tl.tensor,
    heads: tl.tuple,
    owner: tl.tensor,
    followers: tl.tensor,
    lanes: Lanes,
    TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
    ARE_FEW: tl.constexpr,
) -> None:
    """`heads` is the tile's first, and their number."""
    row, real = tl.minimum(lanes.row, heads[1] - 1), lanes.row < heads[1]
    head, own = heads[0] + row, owner * TILE_HEADS + row
    final_log = address(outputs.lse, (request, head))
    first_out = address(outputs.logits, (request, head))
    first_log = (partials.records + own).to(final_log.dtype) if ARE_FEW else final_log
    parts = Parts(first_out, first_log, partials.outputs + own * DIM, partials.logs + own, followers + 1)
    out, log = _merge(parts, TILE_HEADS, lanes, DIM)
    log = store_output(outputs, request, head, real, lanes.channel, out, log, DIM, write_rows)
    if not ARE_FEW:
        tl.debug_barrier()  # every warp has read the log that this replaces
    tl.store(final_log, log, real)


@triton.jit
def merge_record(
    outputs: Outputs,
    partials: Partials,
    owner: tl.tensor,
    group: tl.tensor,
    lanes: Lanes,
    TILE_HEADS: tl.constexpr,
    DIM: tl.constexpr,
) -> None:
    """Finish the tile that a program of Lean left unfinished, if any."""
    record = partials.records + owner * TILE_HEADS
    followers, request, tile = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    if followers > 0:
        _, first_head, heads = heads_of(tile, group, TILE_HEADS)
        merge_followers(
            outputs, partials, request, (first_head, heads), owner, followers, lanes, TILE_HEADS, DIM, False
        )


@triton.jit
def _merge_request(
    outputs: Outputs,
    indptr: tl.tensor,
    work: Work,
    request: tl.tensor,
    heads: tl.tensor,
    lanes: Lanes,
    DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """The steps depend on nothing but the request's number of chunks, so its bits ignore the batch."""
    length, head = length_of(indptr, request), tl.minimum(lanes.row, heads - 1)
    count = tl.cdiv(length, chunk_tokens(work, request, length))
    place = (row_of_chunks(indptr, work, request), head)
    outs, logs = address(outputs.logits, place), address(outputs.lse, place)
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    if work.counts is not None or count > 1:  # see `store_segment`
        out, log = _merge(Parts(outs, logs, outs, logs, count), outputs.split_stride, lanes, DIM)
        store_output(outputs, request, head, lanes.row < heads, lanes.channel, out, log, DIM, write_rows)


@triton.jit
def merge_chunks(
    outputs: Outputs,
    indptr: tl.tensor,
    work: Work,
    turn: tl.tuple,
    heads: tl.tensor,
    lanes: Lanes,
    DIM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """`turn` is this program's place among the requests that the grid has room for, and their number."""
    if work.bounds is None:
        _merge_request(outputs, indptr, work, turn[0], heads, lanes, DIM, OVERLAPS)
    else:
        start, stop = read_bounds(work)
        work = Work(start, stop, *work[2:])
        if OVERLAPS:
            tl.extra.cuda.gdc_wait()
            tl.extra.cuda.gdc_launch_dependents()
        request = work.start + turn[0]
        while request < work.stop:
            if length_of(indptr, request) > work.whole_tokens:  # much quicker than counting its chunks
                _merge_request(outputs, indptr, work, request, heads, lanes, DIM, False)
            request += turn[1]
