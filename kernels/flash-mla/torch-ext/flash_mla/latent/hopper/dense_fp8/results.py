# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""The outputs, and merging the partial results of the requests that several workers shared, in the keys' order."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

_LN_2 = tl.constexpr(math.log(2))


class Outputs(NamedTuple):
    """A *line* is one row of one KV head."""

    out: Any
    lse: Any
    lines: Any  # of a request
    sums: Any  # [partial results, lines, 512]: each partial result as its own output
    logs: Any  # [partial results, lines]: its lse, in base 2, and -inf for no keys


@triton.jit
def final_lse(logs: tl.tensor) -> tl.tensor:
    return tl.where(logs == float("-inf"), float("inf"), logs * _LN_2)


@triton.jit
def finite_shift(maximum: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating: until a valid key comes, the maximum would give -inf - -inf."""
    return tl.where(maximum == float("-inf"), 0.0, maximum)


@triton.jit
def merge_shares(
    merges: tl.tensor,
    bounds: tl.tuple,
    outputs: Outputs,
    IN_PIECES: tl.constexpr,
    PARTS: tl.constexpr,
    LINES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program merges some channels of some lines of one entry of `merges`, PARTS partial results at a time.

    Given a round's `bounds`, programs take its entries in turn.
    """
    tl.extra.cuda.gdc_wait()
    if len(bounds) == 1:
        tl.extra.cuda.gdc_launch_dependents()
        for number in range(tl.program_id(2), tl.load(bounds[0] + 2), tl.num_programs(2)):
            _merge(merges + 3 * number, outputs, IN_PIECES, PARTS, LINES, CHANNELS)
    else:
        _merge(merges + 3 * tl.program_id(2), outputs, IN_PIECES, PARTS, LINES, CHANNELS)


@triton.jit
def _merge(
    entry: tl.tensor,
    outputs: Outputs,
    IN_PIECES: tl.constexpr,
    PARTS: tl.constexpr,
    LINES: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    line = tl.program_id(0) * LINES + tl.arange(0, LINES)[None, :, None]
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, None, :]
    live = line < outputs.lines
    request, leader, followers = tl.load(entry), tl.load(entry + 1), tl.load(entry + 2)
    if followers > 0:
        maximum, total = tl.full((1, LINES, 1), float("-inf"), tl.float32), tl.zeros((1, LINES, 1), tl.float32)
        merged = tl.zeros((1, LINES, CHANNELS), tl.float32)
        for first in range(0, followers + 1, PARTS):
            part = first + tl.arange(0, PARTS)[:, None, None]
            place = (leader + part if IN_PIECES else 2 * (leader + part) + (part == 0)).to(
                tl.int64
            ) * outputs.lines + line
            logs = tl.load(outputs.logs + place, live & (part <= followers), float("-inf"))
            sums = tl.load(outputs.sums + place * 512 + channel, live & (part <= followers), 0.0)
            higher = tl.maximum(maximum, tl.max(logs, 0, keep_dims=True))
            decay, weights = tl.exp2(maximum - finite_shift(higher)), tl.exp2(logs - finite_shift(higher))
            maximum, total = higher, total * decay + tl.sum(weights, 0, keep_dims=True)
            merged = merged * decay + tl.sum(sums * weights, 0, keep_dims=True)
        place = request.to(tl.int64) * outputs.lines + line
        tl.store(outputs.out + place * 512 + channel, merged / tl.where(total == 0.0, 1.0, total), live)
        tl.store(outputs.lse + place, final_lse(maximum + tl.log2(total)), live & (tl.program_id(1) == 0))
