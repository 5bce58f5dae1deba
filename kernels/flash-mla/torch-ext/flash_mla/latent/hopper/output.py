"""Storing a finished segment's output."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import opaque
from ..persistent.results import Results, token_start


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
