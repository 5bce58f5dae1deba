"""A product's jobs, which its programs take in turn: first whole tiles, then splits of the depth of the rest."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..schedule import ROW_TILES_IN_A_BAND, tile_in_bands


class Tile(NamedTuple):
    """A constexpr."""

    rows: int
    columns: int  # 128, or 64 where the two warpgroups take a span each and add their sums
    depth: int  # of one stage of weights
    steps: int  # in one stage of activations
    x_stages: int
    weight_stages: int
    staging: int  # KiB, for strips of results on their way out


class Work(NamedTuple):
    row_tiles: Any
    column_tiles: Any
    depth: Any
    whole_tiles: Any
    splits: Any  # of each other tile
    depth_of_a_split: Any
    jobs: Any


class Job(NamedTuple):
    row: Any
    column: Any
    first: Any  # along the depth
    last: Any
    partial: Any  # the number of its sums among those that are added later, or negative for a whole tile


@triton.jit
def place_of_tile(work: Work, tile: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    # Unsigned, since a program's first load waits for these divisions.
    tile, row_tiles = tile.to(tl.uint32), work.row_tiles.to(tl.uint32)
    if row_tiles <= ROW_TILES_IN_A_BAND:
        row, column = tile % row_tiles, tile // row_tiles
    else:
        row, column = tile_in_bands(tile, row_tiles, work.column_tiles.to(tl.uint32))
    return row.to(tl.int32), column.to(tl.int32)


@triton.jit
def job_of(work: Work, number: tl.tensor, TILE: tl.constexpr) -> Job:
    partial = number - work.whole_tiles
    tile, first, last = number, number * 0, work.depth
    if partial >= 0:
        later = (partial.to(tl.uint32) // work.splits.to(tl.uint32)).to(tl.int32)
        tile, first = work.whole_tiles + later, (partial - later * work.splits) * work.depth_of_a_split
        last = tl.minimum(first + work.depth_of_a_split, last)
    row, column = place_of_tile(work, tile)
    return Job(row * TILE.rows, column * TILE.columns, first, last, partial)
