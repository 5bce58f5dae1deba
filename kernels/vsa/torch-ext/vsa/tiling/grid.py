"""A grid of tokens, and the tiles that cover it."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from ..operands import BLOCKS, checked_triple

Triple = tuple[int, int, int]


class Tiling(NamedTuple):
    grid: Triple
    tile: Triple

    @property
    def tiles(self) -> int:
        return math.prod(count_tiles(self.grid, self.tile))

    @property
    def block(self) -> int:
        return math.prod(self.tile)


def checked_tile(tile_size: Sequence[int]) -> Triple:
    tile = checked_triple("tile_size", tile_size)
    if math.prod(tile) not in BLOCKS:
        raise ValueError(f"Unsupported VSA tile volume {math.prod(tile)}: tile_size {tile} must hold 64, 128 or 256")
    return tile


def count_tiles(grid: Triple, tile: Triple) -> Triple:
    t, h, w = ((extent + edge - 1) // edge for extent, edge in zip(grid, tile, strict=True))
    return t, h, w
