"""The ring of key tiles, whose barriers are known by their addresses so that each warp can arrive by itself.

| Barrier of a stage | Signalled by | Awaited by |
|---|---|---|
| filled | Each lane of the loader as its scales land; one lane again, with the keys' bytes | Each scoring warp |
| free | Each scoring warp, once it has read the scales and its products have finished | The loader |

Both roles walk the same tiles in the same order. A warpgroup's queries are its own, and need only `meet`.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run
from ..persistent.queries import threads
from .memory import TILE_BYTES

_FIRST_OWN_BARRIER = constexpr(8)  # Triton takes the first few
_INITIALISE = constexpr("""{
    .reg .pred p;
    setp.ne.u32 p, $4, 0;
    @p mbarrier.init.shared.b64 [$1], $2;
    @p mbarrier.init.shared.b64 [$1 + 8], $3;
    fence.proxy.async.shared::cta;
}""")
_WAIT = constexpr("{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni AGAIN; }")
_ARRIVE = constexpr("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared.b64 _, [$1]; }")
_EXPECT = constexpr("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared.b64 _, [$1], $2; }")


class Cursor(NamedTuple):
    stage: Any
    phase: Any


@gluon.jit
def filled_barrier(memory: tensor, stage: tensor, RING: constexpr) -> tensor:
    return memory + RING.barriers_at + 16 * stage


@gluon.jit
def initialise(memory: tensor, RING: constexpr) -> None:
    stage = threads()
    arrivals = gl.to_tensor(32 + 1), gl.to_tensor(gl.num_warps())
    exists = (stage < RING.stages).to(gl.int32)
    run(_INITIALISE, "=r,r,r,r,r", (filled_barrier(memory, stage, RING), arrivals[0], arrivals[1], exists))


@gluon.jit
def first_cursor() -> Cursor:
    return Cursor(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def advanced(cursor: Cursor, RING: constexpr) -> Cursor:
    wraps = cursor.stage == RING.stages - 1
    return Cursor(gl.where(wraps, 0, cursor.stage + 1), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def claim(memory: tensor, cursor: Cursor, RING: constexpr) -> tensor:
    """Wait for the stage to be free, and return the barrier that its copies must signal."""
    filled = filled_barrier(memory, cursor.stage, RING)
    run(_WAIT, "=r,r,r", (filled + 8, cursor.phase ^ 1))  # a new barrier counts as having passed phase 1
    run(_EXPECT, "=r,r,r", (filled, gl.to_tensor(TILE_BYTES)))
    return filled


@gluon.jit
def arrive_when_copied(filled: tensor) -> None:
    run("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", "=r,r", (filled,))


@gluon.jit
def receive(memory: tensor, cursor: Cursor, RING: constexpr) -> None:
    run(_WAIT, "=r,r,r", (filled_barrier(memory, cursor.stage, RING), cursor.phase))


@gluon.jit
def release(memory: tensor, cursor: Cursor, RING: constexpr) -> None:
    run(_ARRIVE, "=r,r", (filled_barrier(memory, cursor.stage, RING) + 8,))


@gluon.jit
def meet(warpgroup: tensor) -> None:
    """Once all of a warpgroup's copies have landed, and the tensor cores can see them."""
    PTX: constexpr = "cp.async.wait_all; fence.proxy.async.shared::cta; bar.sync $1, 128;"
    run(PTX, "=r,r", (_FIRST_OWN_BARRIER + warpgroup,))
