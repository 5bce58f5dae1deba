"""The barriers of stages in shared memory, which one loader fills by TMA and several warpgroups read, in turn.

| Barrier of a stage | Signalled by | Awaited by |
|---|---|---|
| `filled` | The loader in `claim`, and the bytes of its loads | Each reader, in `receive` |
| `free` | One thread of each reader, in `release` | The loader, in `claim` |

The functions take an item's number, counted from the program's start. Item i lies in stage i % STAGES.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    filled: Any
    free: Any


@gluon.jit
def new_barriers(COUNT: constexpr, ARRIVALS: constexpr) -> shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(barriers.index(index), count=ARRIVALS)
    return barriers


@gluon.jit
def new_ring(STAGES: constexpr, READERS: constexpr) -> Ring:
    return Ring(new_barriers(STAGES, 1), new_barriers(STAGES, READERS))


@gluon.jit
def stage_and_phase(ring: Ring, item: tensor) -> tuple[tensor, tensor]:
    STAGES: constexpr = ring.filled.shape[0]
    item = gl.to_tensor(item).to(gl.uint32)
    return (item % STAGES).to(gl.int32), (item // STAGES & 1).to(gl.int32)


@gluon.jit
def claim(ring: Ring, item: tensor, BYTES: constexpr) -> tuple[tensor, shared_memory_descriptor]:
    """Wait for the item's stage to be free. Return it, and the barrier that its loads must signal."""
    stage, phase = stage_and_phase(ring, item)
    mbarrier.wait(ring.free.index(stage), phase ^ 1)  # a new barrier counts as having passed phase 1
    mbarrier.expect(ring.filled.index(stage), BYTES)
    return stage, ring.filled.index(stage)


@gluon.jit
def receive(ring: Ring, item: tensor) -> tensor:
    """Wait for the item's loads, and return its stage."""
    stage, phase = stage_and_phase(ring, item)
    mbarrier.wait(ring.filled.index(stage), phase)
    return stage


@gluon.jit
def release(ring: Ring, item: tensor) -> None:
    """One thread arrives for its warpgroup, so all four warps must have finished with the stage."""
    stage, _ = stage_and_phase(ring, item)
    mbarrier.arrive(ring.free.index(stage))
