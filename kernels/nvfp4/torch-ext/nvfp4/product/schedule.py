"""The order of a product's tiles, and how a small product is split to fill the card."""

import triton
import triton.language as tl

from .._runtime import cdiv
from ..layouts import TILE_ROWS

# A split writes float32 sums for its whole tile, so it must have this much depth to pay for them.
_LEAST_SPLIT_DEPTH = 512
# After more, a last wave that leaves the card half idle costs little.
_MOST_WAVES_BEFORE_A_SPLIT_ONE = 8
_ROW_TILES_IN_A_BAND = tl.constexpr(8)


def count_row_tiles(rows: int, tile_rows: int) -> int:
    """A plain 1 where the rows fit one tile, so that a decode step's plan has nothing left to compute from it."""
    return 1 if rows <= tile_rows else cdiv(rows, tile_rows)


def count_splits(tiles: int, depth: int, programs: int) -> int:
    """As many as still run at once."""
    return max(1, min(programs // tiles, depth // _LEAST_SPLIT_DEPTH))


def column_groups(row_tiles: int, columns: int, depth: int, programs: int) -> list[tuple[slice, int]]:
    """Each launch's columns and splits, for tiles as wide as a tile of scales is high.

    A last wave of tiles that would leave half of the programs idle gets a launch of its own, and is split.
    """
    column_tiles = cdiv(columns, TILE_ROWS)
    waves = row_tiles * column_tiles // programs
    whole = waves * programs // row_tiles
    if waves > _MOST_WAVES_BEFORE_A_SPLIT_ONE or whole == column_tiles:
        return [(slice(0, columns), 1)]
    splits = count_splits(row_tiles * (column_tiles - whole), depth, programs)
    if whole == 0 or splits == 1:
        return [(slice(0, columns), splits)]
    return [(slice(0, whole * TILE_ROWS), 1), (slice(whole * TILE_ROWS, columns), splits)]


@triton.jit
def tile_in_bands(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles that run together lie in a band of rows, so that they share operands through the L2 cache."""
    in_full_band = _ROW_TILES_IN_A_BAND * column_tiles
    first = tile // in_full_band * _ROW_TILES_IN_A_BAND
    height = tl.minimum(row_tiles - first, _ROW_TILES_IN_A_BAND)
    return first + tile % in_full_band % height, tile % in_full_band // height


@triton.jit
def steps_of_split(split: tl.tensor, splits: tl.tensor, steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return split * steps // splits, (split + 1) * steps // splits
