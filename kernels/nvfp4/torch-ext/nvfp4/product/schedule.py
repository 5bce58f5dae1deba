"""The order of a product's tiles, and how a small product is split to fill the card."""

import triton
import triton.language as tl

from .._runtime import cdiv

# A split writes float32 sums for its whole tile, so it must have this much depth to pay for them.
_LEAST_SPLIT_DEPTH = 512
ROW_TILES_IN_A_BAND = tl.constexpr(8)


def count_row_tiles(rows: int, tile_rows: int) -> int:
    """A plain 1 where the rows fit one tile, so that a decode step's plan has nothing left to compute from it."""
    return 1 if rows <= tile_rows else cdiv(rows, tile_rows)


def count_splits(tiles: int, depth: int, programs: int) -> int:
    """As many as still run at once."""
    return max(1, min(programs // tiles, depth // _LEAST_SPLIT_DEPTH))


@triton.jit
def tile_in_bands(tile: tl.tensor, row_tiles: tl.tensor, column_tiles: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Tiles that run together lie in a band of rows, so that they share operands through the L2 cache."""
    in_full_band = ROW_TILES_IN_A_BAND * column_tiles
    first = tile // in_full_band * ROW_TILES_IN_A_BAND
    height = tl.minimum(row_tiles - first, ROW_TILES_IN_A_BAND)
    return first + tile % in_full_band % height, tile % in_full_band // height


@triton.jit
def steps_of_split(split: tl.tensor, splits: tl.tensor, steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return split * steps // splits, (split + 1) * steps // splits
