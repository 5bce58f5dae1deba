"""Who signals what in the three kernels, each of which has one loader and two readers, a warpgroup each.

All that they share passes through rings (see `_runtime.ring`). The loader `fill`s a stage by TMA, a reader waits for
it in `acquire`, and the stage is filled again once both readers have called `release`.

| Kernel | Ring | Stages | A reader releases a stage after |
|---|---|---|---|
| `attend_queries` | queries | own | |
| | keys | 2 | its scores |
| | values | 2 | its sums, a step later |
| `differentiate_queries` | queries; grads | own | |
| | keys | 3, or 4 with a tail | its sums |
| | values | 2, or 3 with a tail | its products with the grads |
| `differentiate_keys` | keys; values | own | |
| | steps: grads, queries, statistics | 3, or 6 with a tail | both its sums |

An *own* ring has a stage for each reader. That is filled once and never released, so the reader may pass its results
through it at the end. Every other item goes to both readers, in order.

A descriptor is [heads, a sequence's start, positions, channels], its two middle axes having the same stride. A tile
that starts at a negative position is then filled with zeros there, and not with the previous sequence's tokens.

A tile is a tuple of *pieces*, since 192 channels are not a power of two. Each has its own descriptor.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor

from ..._runtime import ring
from ..._runtime.gluon import start_bulk_load, sync_warps

READERS = constexpr(2)
ROWS = constexpr(64)  # a reader's own
OWN = constexpr(128)  # a program's
LEAD, TAIL = constexpr(128), constexpr(64)  # the widths of pieces
_PIECE = constexpr(gl.NVMMASharedLayout(128, 16, rank=2))


class Tiles(NamedTuple):
    pieces: gl.tuple  # each [stages, rows, width]
    barriers: ring.Ring


@gluon.jit
def new_tiles(descriptors: gl.tuple, STAGES: constexpr) -> Tiles:
    pieces = ()
    for i in gl.static_range(len(descriptors)):
        pieces += (_new_stages(descriptors[i], STAGES),)
    return Tiles(pieces, ring.new_ring(STAGES, READERS))


@gluon.jit
def _new_stages(descriptor: gl.base_value, STAGES: constexpr) -> shared_memory_descriptor:
    SHAPE: constexpr = descriptor.block_type.shape
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES, SHAPE[2], SHAPE[3]], _PIECE)


@gluon.constexpr_function
def _stage_bytes(types: gl.tuple_type) -> int:
    return sum(2 * piece.shape[1] * piece.shape[2] for piece in types.types)


@gluon.jit
def fill(
    tiles: Tiles,
    descriptors: gl.tuple,
    step: tensor,
    head: tensor,
    start: tensor,
    position: tensor,
    MORE_BYTES: constexpr = 0,
) -> gl.tuple:
    """Start loading a step's pieces; return its stage, and its barrier, which also expects MORE_BYTES."""
    stage, barrier = ring.claim(tiles.barriers, step, _stage_bytes(tiles.pieces.type) + MORE_BYTES)
    for i in gl.static_range(len(descriptors)):
        piece = tiles.pieces[i].index(stage)
        whole = piece.reshape([1, 1, piece.shape[0], piece.shape[1]])
        start_bulk_load(descriptors[i], [head, start, position, LEAD if piece.shape[1] == TAIL else 0], barrier, whole)
    return stage, barrier


@gluon.jit
def fill_own(tiles: Tiles, descriptors: gl.tuple, head: tensor, start: tensor, first: tensor) -> None:
    """A program's own tile, a stage for each reader."""
    for half in gl.static_range(READERS):
        fill(tiles, descriptors, half, head, start, first + half * ROWS)


@gluon.jit
def acquire(tiles: Tiles, step: tensor) -> gl.tuple:
    """Wait for a step's pieces."""
    return pieces_of(tiles, ring.receive(tiles.barriers, step))


@gluon.jit
def stage_of(tiles: Tiles, step: tensor) -> tensor:
    return ring.stage_and_phase(tiles.barriers, step)[0]


@gluon.jit
def pieces_of(tiles: Tiles, stage: tensor) -> gl.tuple:
    pieces = ()
    for i in gl.static_range(len(tiles.pieces)):
        pieces += (tiles.pieces[i].index(stage),)
    return pieces


@gluon.jit
def release(tiles: Tiles, step: tensor) -> None:
    sync_warps()  # one thread arrives for all four warps
    ring.release(tiles.barriers, step)
