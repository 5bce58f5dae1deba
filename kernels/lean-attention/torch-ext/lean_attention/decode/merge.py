"""Merging one head's partial results, always in the same order."""

from typing import Any

import triton
import triton.language as tl

from .._runtime import Options, Plan, address
from .arguments import LeanArguments, Outputs, Partials, channels_for
from .call import Call
from .results import store_output
from .schedule import TILE_HEADS, heads_of
from .scores import finite_shift


@triton.jit
def merge_parts(
    first_out: tl.tensor,
    first_log: tl.tensor,
    outs: tl.tensor,
    logs: tl.tensor,
    stride: tl.tensor,
    count: tl.tensor,
    channel: tl.tensor,
    VALUE_DIM: tl.constexpr,
    PARTS: tl.constexpr,
) -> Any:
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
    outputs: Outputs,
    partials: Partials,
    group: tl.tensor,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Program (p, r) finishes head r of the tile that Lean's program p left unfinished, if any."""
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    own, row = tl.program_id(0) * TILE_HEADS, tl.program_id(1)
    record = partials.records + own
    request, tile, followers = tl.load(record), tl.load(record + 1), tl.load(record + 2)
    _, first_head, heads = heads_of(tl.where(followers > 0, tile, 0), group)
    if (followers > 0) & (row < heads):
        head, channel = tl.full((1, 1), first_head + row, tl.int32), tl.arange(0, CHANNELS)[None, :]
        first_log = address(outputs.lse, (request, head))
        first_out, outs = address(outputs.logits, (request, head)), partials.outputs + (own + row) * VALUE_DIM
        logs, count = partials.logs + own + row, followers + 1
        out, log = merge_parts(first_out, first_log, outs, logs, TILE_HEADS, count, channel, VALUE_DIM, PARTS)
        log = store_output(outputs, request, head, head >= 0, channel, out, log, VALUE_DIM)
        tl.debug_barrier()  # every warp has read the log that this replaces
        tl.store(first_log, log)


def add_lean_merge(plan: Plan, call: Call, arguments: LeanArguments, programs: int) -> None:
    """The launch that follows either path's Lean."""
    value_dim, overlaps = call.out.shape[2], plan.device.overlaps
    channels = channels_for(value_dim)
    plan.launch(
        merge_lean,
        (programs, min(call.group, TILE_HEADS.value)),
        Options(warps=4, overlaps=overlaps),
        outputs=arguments.outputs,
        partials=arguments.partials,
        group=call.group,
        VALUE_DIM=value_dim,
        CHANNELS=channels,
        PARTS=min(8192 // channels, 64),
        OVERLAPS=overlaps,
    )
