"""The barriers between a program's roles, at which each warp arrives by itself.

Gluon's own make a role's warps meet before and after every arrival, and often before a wait.
While the tensor cores keep shared memory busy each meeting costs about a hundred cycles, and the
accumulator's two warpgroups run half a product apart.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from .pipeline import SLOTS
from .ptx import run

# One of each for every slot:
LOADED = constexpr(0)  # the item's bytes and its note are in the slot
WIDENED = constexpr(1)  # its FP8 codes have become bf16
ROPE_LOADED = constexpr(2)  # its RoPE channels are in its buffer of weights
SCORED = constexpr(3)  # its weights are written or, for a query, it is in registers
RELEASED = constexpr(4)  # its slot and its buffer of weights are free
# Only slot 0's are used, once a segment:
TAILS_LOADED = constexpr(5)  # the query's channels that stay in shared memory are there
TAILS_READ = constexpr(6)  # the last scores are out, so the next query's may come

# Warps arrive once; so does each of the loader's 128 threads when its copies have landed.
_ARRIVALS = (128 + 4, 8, 128, 4, 8, 128, 4)
_INITIALISE = constexpr(
    "{ .reg .pred others; .reg .b32 thread; mov.u32 thread, %tid.x; setp.ne.u32 others, thread, 0; @others bra DONE;"
    + "".join(
        f"mbarrier.init.shared.b64 [$1 + {32 * kind + 8 * slot}], {arrivals};"
        for kind, arrivals in enumerate(_ARRIVALS)
        for slot in range(SLOTS.value)
    )
    + "DONE: }"
)


@gluon.jit
def initialise(barriers: tensor) -> None:
    run(_INITIALISE, "=r,r", (barriers,))


@gluon.jit
def barrier_at(barriers: tensor, KIND: constexpr, slot: tensor) -> tensor:
    return barriers + 32 * KIND + 8 * slot


@gluon.jit
def wait(barriers: tensor, KIND: constexpr, slot: tensor, phase: tensor) -> None:
    """A new barrier counts as having passed phase 1."""
    PTX: constexpr = "{ .reg .pred p; AGAIN: mbarrier.try_wait.parity.shared.b64 p, [$1], $2; @!p bra.uni AGAIN; }"
    run(PTX, "=r,r,r", (barrier_at(barriers, KIND, slot), phase))


@gluon.jit
def arrive(barriers: tensor, KIND: constexpr, slot: tensor, condition: tensor = True) -> None:
    PTX: constexpr = (
        "{ .reg .pred p; bar.warp.sync -1; elect.sync _|p, -1; setp.ne.and.s32 p, $2, 0, p;"
        "@p mbarrier.arrive.shared.b64 _, [$1]; }"
    )
    run(PTX, "=r,r,r", (barrier_at(barriers, KIND, slot), gl.to_tensor(condition).to(gl.int32)))


@gluon.jit
def arrive_after_copies(barriers: tensor, KIND: constexpr, slot: tensor) -> None:
    run("cp.async.mbarrier.arrive.noinc.shared.b64 [$1];", "=r,r", (barrier_at(barriers, KIND, slot),))


@gluon.jit
def new_barriers(COUNT: constexpr, ARRIVALS: constexpr) -> shared_memory_descriptor:
    """Gluon's own, for the kernels that have time for them."""
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(COUNT):
        mbarrier.init(barriers.index(stage), count=ARRIVALS)
    return barriers
