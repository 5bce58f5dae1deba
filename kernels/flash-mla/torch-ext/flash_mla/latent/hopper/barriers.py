"""Barriers, known by their addresses, at which each warp arrives by itself.

Gluon's own make a role's warps meet before and after every arrival, and often before a wait.
While the tensor cores keep shared memory busy each meeting costs about a hundred cycles, and the
accumulator's two warpgroups run half a product apart.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run


class Gate(NamedTuple):
    """A barrier, and the phase whose end is awaited. A new barrier counts as having passed phase 1."""

    barrier: tensor
    phase: tensor


def initialisation(arrivals: dict[int, int]) -> constexpr:
    """PTX in which one thread sets up a barrier at each offset from $1, for so many arrivals."""
    return constexpr(
        "{ .reg .pred others; .reg .b32 thread; mov.u32 thread, %tid.x; setp.ne.u32 others, thread, 0;"
        "@others bra DONE;"
        + "".join(f"mbarrier.init.shared.b64 [$1 + {offset}], {count};" for offset, count in arrivals.items())
        + "DONE: }"
    )


@gluon.jit
def pass_gate(gate: Gate) -> None:
    PTX: constexpr = "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni AGAIN; }"
    run(PTX, "=r,r,r", (gate.barrier, gate.phase))


@gluon.jit
def arrive_by_warp(barrier: tensor, condition: tensor) -> None:
    PTX: constexpr = (
        "{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; setp.ne.and.s32 p, $2, 0, p;"
        "@p mbarrier.arrive.shared.b64 _, [$1]; }"
    )
    run(PTX, "=r,r,r", (barrier, gl.to_tensor(condition).to(gl.int32)))


@gluon.jit
def arrive_when_copied(barrier: tensor) -> None:
    """Each thread arrives once its own copies have landed."""
    run("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", "=r,r", (barrier,))


@gluon.jit
def arrive_when_stored(barrier: tensor) -> None:
    """Each thread arrives, with its own stores made visible to the tensor cores."""
    run("fence.proxy.async.shared::cta; mbarrier.arrive.shared.b64 _, [$1];", "=r,r", (barrier,))
