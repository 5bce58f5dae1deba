"""Rings of tiles in shared memory, which a loader fills by TMA and two warpgroups read.

A descriptor is [heads, a sequence's start, positions, channels], its two middle axes having the same stride. A tile
that starts at a negative position is then filled with zeros there, and not with the previous sequence's tokens.

A tile is a tuple of *pieces*, since 192 channels are not a power of two.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ..barriers import new_barriers
from ..compat import start_bulk_load, sync_warps
from ..pipeline import PANELS

ROWS = constexpr(64)  # a warpgroup's own
OWN = constexpr(128)  # a program's
LEAD, TAIL = constexpr(128), constexpr(64)  # the widths of pieces


class Ring(NamedTuple):
    pieces: gl.tuple  # each [stages, rows, width]
    loaded: shared_memory_descriptor
    released: shared_memory_descriptor


@gluon.jit
def sources(lead: gl.base_value, tail: gl.base_value) -> gl.tuple:
    """The descriptors of a tensor's pieces."""
    if tail is None:
        return (lead,)
    else:
        return lead, tail


@gluon.jit
def new_ring(descriptors: gl.tuple, STAGES: constexpr) -> Ring:
    pieces = ()
    for i in gl.static_range(len(descriptors)):
        pieces += (_new_stages(descriptors[i], STAGES),)
    return Ring(pieces, new_barriers(STAGES, 1), new_barriers(STAGES, 2))


@gluon.jit
def _new_stages(descriptor: gl.base_value, STAGES: constexpr) -> shared_memory_descriptor:
    SHAPE: constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES, SHAPE[2], SHAPE[3]], PANELS)


@gluon.jit
def stage_of(ring: Ring, step: tensor) -> gl.tuple:
    """And the phase of its barriers."""
    STAGES: constexpr = ring.loaded.shape[0]
    step = gl.to_tensor(step).to(gl.uint32)
    return (step % STAGES).to(gl.int32), (step // STAGES & 1).to(gl.int32)


@gluon.constexpr_function
def _stage_bytes(types: gl.tuple_type) -> int:
    return sum(2 * piece.shape[1] * piece.shape[2] for piece in types.types)


@gluon.jit
def fill(
    ring: Ring, descriptors: gl.tuple, step: tensor, head: tensor, start: tensor, position: tensor,
    MORE_BYTES: constexpr = 0,
) -> gl.tuple:  # fmt: skip
    """Start loading a step's pieces; return its stage, and its barrier, which also expects MORE_BYTES."""
    stage, phase = stage_of(ring, step)
    barrier = ring.loaded.index(stage)
    mbarrier.wait(ring.released.index(stage), phase ^ 1)
    mbarrier.expect(barrier, _stage_bytes(ring.pieces.type) + MORE_BYTES)
    for i in gl.static_range(len(descriptors)):
        piece = ring.pieces[i].index(stage)
        whole = piece.reshape([1, 1, piece.shape[0], piece.shape[1]])
        start_bulk_load(descriptors[i], [head, start, position, LEAD if piece.shape[1] == TAIL else 0], barrier, whole)
    return stage, barrier


@gluon.jit
def acquire(ring: Ring, step: tensor) -> gl.tuple:
    """Wait for a step's pieces."""
    stage, phase = stage_of(ring, step)
    mbarrier.wait(ring.loaded.index(stage), phase)
    return pieces_of(ring, stage)


@gluon.jit
def pieces_of(ring: Ring, stage: tensor) -> gl.tuple:
    pieces = ()
    for i in gl.static_range(len(ring.pieces)):
        pieces += (ring.pieces[i].index(stage),)
    return pieces


@gluon.jit
def release(ring: Ring, step: tensor) -> None:
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(ring.released.index(stage_of(ring, step)[0]))


@gluon.jit
def fill_own(ring: Ring, descriptors: gl.tuple, head: tensor, start: tensor, first: tensor) -> None:
    """A program's own tile, a stage for each warpgroup."""
    for half in gl.static_range(2):
        fill(ring, descriptors, half, head, start, first + half * ROWS)
