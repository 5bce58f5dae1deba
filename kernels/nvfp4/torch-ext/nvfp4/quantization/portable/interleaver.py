"""Moving linear scales into the 128x4 layout."""

import triton
import triton.language as tl

from ..scales import LAYOUT_128X4, scale_offsets, tile_of_program

TILE_ROWS, TILE_BLOCKS = tl.constexpr(128), tl.constexpr(16)


@triton.jit(do_not_specialize=["rows", "padded_rows"])
def interleave_scales(
    linear: tl.tensor, tiled: tl.tensor, rows: tl.tensor, padded_rows: tl.tensor, blocks: tl.tensor
) -> None:
    """Each matrix of a batch is padded by itself."""
    row, first = tile_of_program(blocks, TILE_ROWS, TILE_BLOCKS)
    block = first + tl.arange(0, TILE_BLOCKS)
    matrix, own_row = row // padded_rows, row % padded_rows
    real = (own_row < rows)[:, None] & (block < blocks)[None, :]
    scales = tl.load(linear + ((matrix * rows + own_row) * blocks)[:, None] + block[None, :], real, 0)
    tl.store(
        tiled + scale_offsets(row[:, None], block[None, :], blocks, LAYOUT_128X4),
        scales,
        (block < tl.cdiv(blocks, 4) * 4)[None, :],
    )
