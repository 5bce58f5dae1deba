"""Warpgroup products of any height, in PTX. Gluon's shapes are powers of two, and two products cost more than one.

Every tensor here is [line, thread], so that it is two registers: lines g and g + 8 of a warp's 16. Sums are a tuple of
these, in which element 2 b + i has rows 8 b + 2 t + i for thread t.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run
from .fragments import LINES, THREADS

BAND_ROWS = constexpr(8)
_MOST_ROWS = 256  # of one instruction


@gluon.constexpr_function
def _step_ptx(dtype: gl.dtype, count: int) -> str:
    """The operands are `count` sums, twice, then each block's two left sides, then the right side's address / 16."""
    kind, rows = "f16" if dtype == gl.float16 else "bf16", 4 * count
    height = rows if rows <= _MOST_ROWS else rows // 2
    lines = ["{ .reg .b32 start; .reg .b64 right; wgmma.fence.sync.aligned;"]
    for block in range(4):
        left = ", ".join(f"${4 * count + 4 * block + i}" for i in range(4))
        for first in range(0, rows, height):
            sums = ", ".join(f"${(first + row) // 2 + i}" for row in range(0, height, 8) for i in (0, 2, 1, 3))
            # Rows of 128 swizzled bytes, in groups of eight.
            lines.append(
                f"add.u32 start, ${4 * count + 16}, {8 * first + 2 * block}; mov.b64 right, {{start, 0x40000040}};"
            )
            shape = f"m64n{height}k16.f32.{kind}.{kind}"
            lines.append(f"wgmma.mma_async.sync.aligned.{shape} {{{sums}}}, {{{left}}}, right, 1, 1, 1, 0;")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.constexpr_function
def _in_place(count: int, others: int) -> str:
    return ",".join(["=f"] * (2 * count) + [str(i) for i in range(2 * count)] + ["r"] * (2 * others))


@gluon.jit
def new_sums(ROWS: constexpr) -> gl.tuple:
    return (gl.full([LINES, 4], 0, gl.float32, THREADS),) * (ROWS // 4)


@gluon.jit
def start_step(weights: gl.tuple, x: tensor, sums: gl.tuple, DTYPE: constexpr) -> gl.tuple:
    """`x` is the address of [rows, 64] activations, over 16. No sum may be read before `await_sums`."""
    PTX: constexpr = _step_ptx(DTYPE, len(sums))
    operands = sums + weights + (x,)
    return gl.inline_asm_elementwise(PTX, _in_place(len(sums), 9), operands, (gl.float32,) * len(sums), False, 2)


@gluon.jit
def await_earlier_steps() -> None:
    run("wgmma.wait_group.sync.aligned 1;", "=r", ())


@gluon.jit
def await_sums(sums: gl.tuple) -> gl.tuple:
    PTX: constexpr = "wgmma.wait_group.sync.aligned 0;"
    return gl.inline_asm_elementwise(PTX, _in_place(len(sums), 0), sums, (gl.float32,) * len(sums), False, 2)


@gluon.jit
def as_matrix(sums: gl.tuple) -> tensor:
    """[line, row], for a power of two of bands."""
    if len(sums) == 2:
        return gl.join(sums[0], sums[1]).reshape(LINES, BAND_ROWS)
    else:
        halves = gl.join(as_matrix(sums[: len(sums) // 2]), as_matrix(sums[len(sums) // 2 :]))
        return halves.permute(0, 2, 1).reshape(LINES, 4 * len(sums))
