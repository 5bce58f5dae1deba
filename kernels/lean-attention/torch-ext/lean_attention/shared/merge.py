"""Merging one head's partial results, always in the same order."""

from typing import Any

import triton
import triton.language as tl

from .arguments import Outputs, Partials
from .results import rows_of, store_output
from .schedule import TILE_HEADS, heads_of
from .scores import finite_shift


@triton.jit
def merge_parts(
    first_out: tl.tensor, first_log: tl.tensor, outs: tl.tensor, logs: tl.tensor, stride: tl.tensor, count: tl.tensor,
    channel: tl.tensor, VALUE_DIM: tl.constexpr, PARTS: tl.constexpr,
) -> Any:  # fmt: skip
    """Part 0 has pointers of its own. Part i's log is i strides from `logs`, and its output VALUE_DIM times as far."""
    top = tl.load(first_log, count > 0, float("-inf"))
    total = tl.full((1, 1), 1.0, tl.float32)
    merged = tl.load(first_out + channel, (count > 0) & (channel < VALUE_DIM), 0.0)
    for start in range(1, count, PARTS):
        part = start + tl.arange(0, PARTS)[:, None]
        steps, present = part.to(tl.int64) * stride, part < count
        out = tl.load(outs + steps * VALUE_DIM + channel, present & (channel < VALUE_DIM), 0.0)
        log = tl.load(logs + steps, present, float("-inf"))
        new_top = tl.maximum(top, tl.max(log, 0, keep_dims=True))
        shift = finite_shift(new_top)
        decay, weights = tl.exp(top - shift), tl.exp(log - shift)
        total = total * decay + tl.sum(weights, 0, keep_dims=True)
        merged = merged * decay + tl.sum(out * weights, 0, keep_dims=True)
        top = new_top
    total = tl.where(total == 0.0, 1.0, total)
    return merged / total, top + tl.log(total)


@triton.jit
def merge_lean(
    outputs: Outputs, partials: Partials, group: tl.tensor,
    VALUE_DIM: tl.constexpr, CHANNELS: tl.constexpr, PARTS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """Program (p, r) finishes head r of the tile that Lean's program p left unfinished, if any."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    own, row = tl.program_id(0) * TILE_HEADS, tl.program_id(1)
    record = partials.records + own
    request, tile, followers = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    _, first_head, heads = heads_of(tl.where(followers > 0, tile, 0), group)
    if (followers > 0) & (row < heads):
        head, channel = tl.full((1, 1), first_head + row, tl.int32), tl.arange(0, CHANNELS)[None, :]
        first_log = rows_of(outputs.lse, request, head)
        out, log = merge_parts(
            rows_of(outputs.logits, request, head), first_log, partials.outputs + (own + row) * VALUE_DIM,
            partials.logs + own + row, TILE_HEADS, followers + 1, channel, VALUE_DIM, PARTS,
        )  # fmt: skip
        log = store_output(outputs, request, head, head >= 0, channel, out, log, VALUE_DIM)
        tl.debug_barrier()  # every warp has read the log that this replaces
        tl.store(first_log, log)
