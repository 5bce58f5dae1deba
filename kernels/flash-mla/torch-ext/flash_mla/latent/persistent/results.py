"""Where a finished segment goes: to the caller's outputs, or to a partial result to be merged."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import opaque
from .variant import BY_ROW

LOG2E = constexpr(1.4426950408889634)
HEADROOM = constexpr(5.0)  # weights may reach 2**HEADROOM before their base moves, so sums are seldom rescaled
NO_BASE = constexpr(-(2.0**126))  # before any valid key; finite, so that holes give exp2(-inf)

# A partial result is float32: 64 heads' base-2 log-sum-exps, their largest scores, their outputs.
# The outputs keep the order of the accumulator's registers, so that a warp stores 512 contiguous
# bytes: [head // 16, channel // 8, head % 8, channel // 2 % 4, head // 8 % 2, channel % 2].
# The statistics pair heads likewise: [head // 16, head % 8, head // 8 % 2].
# Its place is counted in units, of which it needs one for each 16 real heads.
PARTIAL_STATS = constexpr(2 * 64)
PARTIAL_UNIT = constexpr(PARTIAL_STATS.value + 16 * 512)
PARTIAL_SIZE = constexpr(4 * PARTIAL_UNIT.value)


class Outputs(NamedTuple):
    out: tensor
    lse: tensor
    max_logits: tensor
    sink: tensor
    has_sink: tensor
    partials: tensor
    heads: tensor
    token_stride: gl.tuple = ()  # of `out` in 16 bytes, if it has gaps between its tokens


class Results(NamedTuple):
    """`Outputs`, as the roles hold them."""

    out: tensor
    lse: tensor
    max_logits: tensor
    sink: tensor  # null if there is none
    partials: tensor
    heads: tensor
    token_stride: gl.tuple


@gluon.jit
def results_of(outputs: Outputs) -> Results:
    """A null sink spares the flag, for which shared memory has no room: Triton passes these to the roles there."""
    sink = (outputs.sink.to(gl.int64) * outputs.has_sink).to(outputs.sink.dtype)
    return Results(
        outputs.out, outputs.lse, outputs.max_logits, sink, outputs.partials, outputs.heads, outputs.token_stride
    )


@gluon.jit
def token_start(results: Results, query: tensor) -> tensor:
    if len(results.token_stride) == 1:
        return results.out + query.to(gl.int64) * results.token_stride[0] * 8
    else:
        return results.out + query.to(gl.int64) * results.heads * 512


@gluon.jit
def is_partial(target: tensor) -> tensor:
    return (target & 1) == 1


@gluon.jit
def conclude(
    results: Results,
    query: tensor,
    head: tensor,
    sink: tensor,
    top: tensor,
    base: tensor,
    total: tensor,
    stores: tensor,
    HAS_MAX_LOGITS: constexpr,
    IN_BASE_2: constexpr = False,
) -> tensor:
    """Store the statistics of heads whose weights, over 2**base, sum to total; return their outputs' normalisers."""
    row = query.to(gl.int64) * results.heads + head
    UNIT: constexpr = 1.0 if IN_BASE_2 else LOG2E
    gl.store(results.lse + row, gl.where(total == 0, float("inf"), (base + gl.log2(total)) / UNIT), stores)
    if HAS_MAX_LOGITS:
        top = top * LOG2E if IN_BASE_2 else top
        gl.store(results.max_logits + row, gl.where(total == total, top, total), stores)  # maxima ignore NaN
    return gl.where(total == 0, 0.0, 1.0 / (total + gl.exp2(sink * LOG2E - base)))


@gluon.jit
def read_sinks(results: Results, head: tensor) -> tensor:
    return gl.load(results.sink + head, (head < results.heads) & (results.sink.to(gl.int64) != 0), float("-inf"))


@gluon.jit
def finish_heads(
    results: Results, target: tensor, row: tensor, top: tensor, base: tensor, total: tensor, VARIANT: constexpr
) -> tensor:
    """`conclude` a segment's 64 heads, or leave that to the merge."""
    row = gl.convert_layout(row, total.type.layout, assert_trivial=True)
    if VARIANT.splits and is_partial(target):
        paired = row // 16 * 16 + row % 8 * 2 + row // 8 % 2
        stats = results.partials + (target >> 1) * PARTIAL_UNIT + paired
        gl.store(stats, base + gl.log2(total))
        if VARIANT.lookup == BY_ROW:
            gl.store(stats + 64, top)
        normaliser = gl.where(total == 0, 0.0, 1.0 / total)
    else:
        head = gl.program_id(0) * 64 + row
        sink, real = read_sinks(results, head), head < results.heads
        normaliser = conclude(
            results, target >> 1, head, sink, top, base, total, real, VARIANT.lookup == BY_ROW, VARIANT.in_base_2
        )
    return normaliser


@gluon.jit
def store_partial(results: Results, target: tensor, out: tensor, FIRST_CHANNEL: constexpr = 0) -> None:
    """`out` is [heads, channels]."""
    GROUPS: constexpr = out.shape[0] // 16
    SIZE: constexpr = 16 * out.shape[1]
    groups = out.reshape([GROUPS, 2, 8, out.shape[1] // 8, 4, 2]).permute((0, 3, 2, 4, 1, 5)).reshape([GROUPS, SIZE])
    group = gl.arange(0, GROUPS, gl.SliceLayout(1, groups.type.layout))[:, None] + opaque(0)
    starts = results.partials + (target >> 1) * PARTIAL_UNIT + (PARTIAL_STATS + 16 * FIRST_CHANNEL) + group * (16 * 512)
    pointers = starts + gl.arange(0, SIZE, gl.SliceLayout(0, groups.type.layout))[None, :]
    gl.store(gl.multiple_of(pointers, [16, 16]), groups, mask=gl.program_id(0) * 64 + group * 16 < results.heads)
