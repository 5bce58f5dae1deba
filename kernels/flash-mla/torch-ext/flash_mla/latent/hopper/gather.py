"""Asynchronous copies of 64 scattered rows into shared memory, by the loader's 128 threads.

A warp copies 16 rows. This is PTX so that the addresses are ready before the wait for the buffer,
and so that copies follow each other without the barriers that Gluon would put between them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import pinned, run, shared_value
from ..persistent.sources import Rows, byte_of
from .barriers import Gate
from .memory import PANEL_BYTES


@gluon.jit
def loader_threads() -> tensor:
    return pinned(gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])))


@gluon.jit
def row_of(thread: tensor) -> tensor:
    """Lanes l and l + 16 share a row."""
    return thread >> 5 << 4 | thread & 15


@gluon.jit
def hole_bits(rows: Rows) -> tensor:
    """A word for each warp's 16 rows."""
    PTX: constexpr = "{ .reg .pred hole; setp.eq.s32 hole, $1, -1; vote.sync.ballot.b32 $0, hole, -1; }"
    return shared_value(run(PTX, "=r,r", (rows.offset,)).reshape([4, 32]), 1)


@gluon.constexpr_function
def _row_copies(start: int, panels: int, last_from: int) -> str:
    """Eight lanes copy 128 contiguous bytes: scattered pieces of 16 are several times slower."""
    sources = {panel: start + 128 * panel for panel in range(panels)} | ({7: last_from} if last_from else {})
    lines = [
        ".reg .b32 t, lane_row, to<2>, offset<4>; .reg .b64 start, from<4>; .reg .pred open, hole<4>;",
        "and.b32 t, $1, 7; mad.wide.u32 start, t, 16, $3; bfe.u32 lane_row, $1, 3, 2;",
        "xor.b32 t, t, lane_row; mad.lo.u32 t, lane_row, 8, t; mad.lo.u32 to0, t, 16, $4;",
        "and.b32 t, $1, 96; mad.lo.u32 to0, t, 64, to0; xor.b32 to1, to0, 64;",
    ]
    for i in range(4):
        lines.append(
            f"add.u32 t, lane_row, {4 * i}; shfl.sync.idx.b32 offset{i}, $2, t, 31, -1;"
            f"setp.eq.s32 hole{i}, offset{i}, -1; mad.wide.u32 from{i}, offset{i}, 16, start;"
        )
    lines.append("AGAIN: mbarrier.try_wait.parity.shared.b64 open, [$5], $6; @!open bra.uni AGAIN;")
    for i in range(4):
        for panel, byte in sources.items():
            to = 512 * i + panel * PANEL_BYTES.value
            lines.append(f"cp.async.cg.shared.global [to{i % 2} + {to}], [from{i} + {byte}], 16, hole{i};")
    return "{\n" + "\n".join(lines) + "\n}"


@gluon.jit
def copy_rows(
    thread: tensor,
    rows: Rows,
    buffer: tensor,
    gate: Gate,
    START: constexpr,
    PANELS: constexpr,
    LAST_FROM: constexpr = 0,
) -> None:
    """Once the gate opens, fill a buffer's first PANELS from byte START of each row, and its eighth from LAST_FROM."""
    operands = (thread, rows.offset, rows.source, buffer, gate.barrier, gate.phase)
    run(_row_copies(START, PANELS, LAST_FROM), "=r,r,r,l,r,r,r", operands)


@gluon.constexpr_function
def _piece_copy(size: int) -> str:
    return (
        "{ .reg .pred active, hole; setp.ne.s32 active, $4, 0; setp.eq.s32 hole, $3, -1;"
        f"@active cp.async.{'cg' if size == 16 else 'ca'}.shared.global [$1], [$2], {size}, hole; }}"
    )


@gluon.jit
def copy_piece(rows: Rows, start: tensor, to: tensor, active: tensor, SIZE: constexpr) -> None:
    """Each active thread copies SIZE bytes from byte `start` of its row."""
    run(_piece_copy(SIZE), "=r,r,l,r,r", (to, byte_of(rows, start), rows.offset, gl.to_tensor(active).to(gl.int32)))


@gluon.jit
def prefetch_line(rows: Rows, START: constexpr) -> None:
    PTX: constexpr = "{ .reg .pred valid; setp.ne.s32 valid, $2, -1; @valid prefetch.global.L2 [$1]; }"
    run(PTX, "=r,l,r", (byte_of(rows, START), rows.offset))


@gluon.jit
def finish_copies() -> None:
    run("cp.async.wait_all;", "=r", ())
