"""Where a block's scale is stored, and which tile of a matrix a program takes."""

from collections.abc import Sequence

import triton
import triton.language as tl

from .._runtime import cdiv
from ..layouts import SfLayout

LAYOUT_128X4 = tl.constexpr(int(SfLayout.layout_128x4))
_LAYOUT_8X4 = tl.constexpr(int(SfLayout.layout_8x4))


@triton.jit
def scale_offsets(row: tl.tensor, block: tl.tensor, blocks: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """In bytes, from 64-bit rows and blocks that broadcast against them. Gluon may call it too."""
    tiles = (blocks + 3) // 4
    if LAYOUT == LAYOUT_128X4:
        down = (row >> 7) * tiles * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4
        across = block // 4 * 512 + block % 4
    elif LAYOUT == _LAYOUT_8X4:
        down = (row >> 3) * tiles * 32 + (row & 7) * 4
        across = block // 4 * 32 + block % 4
    else:
        down = row * blocks
        across = block
    return down + across


@triton.jit
def tile_of_program(columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's 64-bit rows and its first column, in a flat grid: only the first axis is long enough."""
    across = tl.cdiv(columns, COLUMNS)
    return (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across * COLUMNS


def grid_of_tiles(shape: Sequence[int], tile_rows: int, tile_columns: int) -> tuple[int]:
    rows, columns = shape
    return (cdiv(rows, tile_rows) * cdiv(columns, tile_columns),)
