"""Where a finished segment goes: to the caller's outputs, or to a partial result to be merged."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import opaque
from .variant import BY_ROW

LOG2E = constexpr(1.4426950408889634)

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


def _output_store() -> constexpr:
    """A warp's 16 heads by 256 channels pass through 8 KB of its own, and leave as whole cache lines.

    Operands come 128 times each, or 64 if 16 bits wide: the outputs, the first one's position in
    the tile, the staging slot, the tile's first row, and its number of real heads.
    """
    position, staging, first_row, heads = (f"${128 + 64 + 128 * i}" for i in range(4))
    lines = [
        ".reg .b32 lane, row, side, own, at, t, v<64>; .reg .b64 to; .reg .pred real;",
        f"mov.u32 lane, %laneid; shr.u32 row, {position}, 9; and.b32 row, row, 48; bfe.u32 side, {position}, 7, 1;",
        f"mad.lo.u32 own, side, 64, row; mad.lo.u32 own, own, 512, {staging};",
        # Rows are 512 bytes, their chunks swizzled by the row's number.
        "shr.u32 at, lane, 4; and.b32 t, lane, 7; xor.b32 at, at, t; shl.b32 at, at, 4;",
        "and.b32 t, lane, 15; mad.lo.u32 at, t, 512, at; add.u32 at, at, own;",
    ]
    for i in range(16):
        values = ", ".join(f"${128 + 4 * i + k}" for k in range(4))
        lines.append(f"xor.b32 t, at, {32 * (i % 4)};")
        lines.append(f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [t + {128 * (i // 4)}], {{{values}}};")
    lines += [
        "bar.warp.sync -1; mad.lo.u32 at, lane, 16, own;",
        # A warpgroup has every other run of 128 channels.
        "and.b32 t, lane, 16; add.u32 t, t, lane; mad.lo.u32 t, side, 16, t; mad.lo.u32 t, row, 64, t;",
        f"mad.wide.u32 to, t, 16, {first_row}; sub.s32 row, {heads}, row;",
    ]
    quads = ["{" + ", ".join(f"v{4 * i + k}" for k in range(4)) + "}" for i in range(16)]
    lines += [f"xor.b32 t, at, {16 * (i % 8)}; ld.shared.v4.b32 {quads[i]}, [t + {512 * i}];" for i in range(16)]
    for i, quad in enumerate(quads):
        lines.append(f"setp.gt.s32 real, row, {i}; @real st.global.cs.v4.b32 [to + {1024 * i}], {quad};")
    return constexpr("{\n" + "\n".join(lines) + "\n}")


_STORE_OUTPUT = _output_store()
_STORE_OUTPUT_CONSTRAINTS = constexpr(",".join(["=r"] * 128 + ["r"] * (64 + 2 * 128) + ["l"] * 128 + ["r"] * 128))


@gluon.jit
def store_output(results: Results, target: tensor, out: tensor, staging: tensor) -> None:
    """In PTX, since Gluon would keep a dozen addresses between segments, in spills that have left the cache."""
    head = gl.arange(0, 64, gl.SliceLayout(1, out.type.layout))[:, None]
    position = head * 512 + gl.arange(0, 512, gl.SliceLayout(0, out.type.layout))[None, :] + opaque(0)
    first_head = gl.program_id(0) * 64
    if len(results.token_stride) == 1:
        first_row = (token_start(results, target >> 1) + first_head * 512).to(gl.int64)
    else:
        first_row = (results.out + ((target >> 1).to(gl.int64) * results.heads + first_head) * 512).to(gl.int64)
    operands = (out.to(results.out.dtype.element_ty), position, staging, first_row, results.heads - first_head)
    gl.inline_asm_elementwise(_STORE_OUTPUT, _STORE_OUTPUT_CONSTRAINTS, operands, gl.int32, False, 128)


@gluon.jit
def store_partial(results: Results, target: tensor, out: tensor) -> None:
    groups = out.reshape([4, 2, 8, 64, 4, 2]).permute((0, 3, 2, 4, 1, 5)).reshape([4, 16 * 512])
    group = gl.arange(0, 4, gl.SliceLayout(1, groups.type.layout))[:, None] + opaque(0)
    starts = results.partials + (target >> 1) * PARTIAL_UNIT + PARTIAL_STATS + group * (16 * 512)
    pointers = starts + gl.arange(0, 16 * 512, gl.SliceLayout(0, groups.type.layout))[None, :]
    gl.store(gl.multiple_of(pointers, [16, 16]), groups, mask=gl.program_id(0) * 64 + group * 16 < results.heads)
