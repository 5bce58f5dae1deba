"""Moving tokens between raster order and tiles. Places are computed from the grid, so there is no table to keep."""

from typing import Any

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..grid import Tiling

SLOTS = tl.constexpr(64)  # of one program; every block is a multiple


@triton.jit
def _clipped(tiling: Tiling, tile: tl.tensor) -> Any:
    """A tile's first corner, and its extents within the grid."""
    grid, edges = tiling
    down, across = tl.cdiv(grid[1], edges[1]), tl.cdiv(grid[2], edges[2])
    t, h, w = tile // across // down * edges[0], tile // across % down * edges[1], tile % across * edges[2]
    extents = tl.minimum(grid[0] - t, edges[0]), tl.minimum(grid[1] - h, edges[1]), tl.minimum(grid[2] - w, edges[2])
    return (t, h, w), extents


@triton.jit(do_not_specialize=["tiling", "tiles"])
def count_tokens(tiling: Tiling, sizes: tl.tensor, tiles: tl.tensor) -> None:
    tile = tl.program_id(0) * SLOTS + tl.arange(0, SLOTS)
    _, extents = _clipped(tiling, tile)
    tl.store(sizes + tile, extents[0] * extents[1] * extents[2], tile < tiles)


@triton.jit(do_not_specialize=["tiling", "first", "heads", "tiles"])
def move_tokens(
    tiling: Tiling,
    raster: Strided,
    tiled: tl.tensor,
    first: tl.tensor,
    heads: tl.tensor,
    tiles: tl.tensor,
    TO_TILES: tl.constexpr,
    BLOCK: tl.constexpr,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    program, slot, channel = tl.program_id(0), tl.arange(0, SLOTS)[:, None], tl.arange(0, CHANNELS)[None, :]
    block, lane = program // (BLOCK // SLOTS), program % (BLOCK // SLOTS) * SLOTS + slot
    head = first + block // tiles
    corner, extents = _clipped(tiling, block % tiles)
    line = lane // extents[2]
    t, h, w = line // extents[1], line % extents[1], lane % extents[2]
    token = ((corner[0] + t) * tiling.grid[1] + corner[1] + h) * tiling.grid[2] + corner[2] + w
    is_real = (t < extents[0]) & (channel < DIM)
    tokens = address(raster, (head // heads, head % heads, token, channel))
    slots = tiled + (program.to(tl.int64) * SLOTS + slot) * DIM + channel
    if TO_TILES:
        tl.store(slots, tl.load(tokens, is_real, 0.0), channel < DIM)
    else:
        tl.store(tokens, tl.load(slots, is_real), is_real)
