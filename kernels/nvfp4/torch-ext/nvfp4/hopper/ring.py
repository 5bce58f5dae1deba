"""Stages of shared memory that one warp fills and two warpgroups read, in turn."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import mbarrier


class Ring(NamedTuple):
    """Its functions take an item's number, counted from the program's start."""

    filled: Any
    free: Any


@gluon.jit
def new_ring(STAGES: constexpr) -> Ring:
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    free = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    for stage in gl.static_range(STAGES):
        mbarrier.init(filled.index(stage), count=1)
        mbarrier.init(free.index(stage), count=2)
    return Ring(filled, free)


@gluon.jit
def _stage_and_phase(ring: Ring, item: tensor) -> tuple[tensor, tensor]:
    STAGES: constexpr = ring.filled.shape[0]
    lap = (item.to(gl.uint32) // STAGES).to(gl.int32)
    return item - lap * STAGES, lap & 1


@gluon.jit
def claim(ring: Ring, item: tensor, BYTES: constexpr) -> tuple[tensor, shared_memory_descriptor]:
    """Wait for the item's stage to be free. Return it, and the barrier that its loads must signal."""
    stage, phase = _stage_and_phase(ring, item)
    mbarrier.wait(ring.free.index(stage), phase ^ 1)  # a new barrier counts as having passed phase 1
    mbarrier.expect(ring.filled.index(stage), BYTES)
    return stage, ring.filled.index(stage)


@gluon.jit
def receive(ring: Ring, item: tensor) -> tensor:
    stage, phase = _stage_and_phase(ring, item)
    mbarrier.wait(ring.filled.index(stage), phase)
    return stage


@gluon.jit
def release(ring: Ring, item: tensor) -> None:
    stage, _ = _stage_and_phase(ring, item)
    mbarrier.arrive(ring.free.index(stage))
