"""Where a block's scale is stored, and moving scales into the 128x4 layout."""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import SfLayout, scale_shape

LAYOUT_128X4 = tl.constexpr(int(SfLayout.layout_128x4))
_LAYOUT_8X4 = tl.constexpr(int(SfLayout.layout_8x4))


@triton.jit
def scale_offsets(row: tl.tensor, block: tl.tensor, blocks: tl.tensor, LAYOUT: tl.constexpr) -> tl.tensor:
    """[rows, blocks] byte offsets, from 64-bit rows."""
    tiles = tl.cdiv(blocks, 4)
    if LAYOUT == LAYOUT_128X4:
        down = (row >> 7) * tiles * 512 + (row & 31) * 16 + (row >> 5 & 3) * 4
        across = block // 4 * 512 + block % 4
    elif LAYOUT == _LAYOUT_8X4:
        down = (row >> 3) * tiles * 32 + (row & 7) * 4
        across = block // 4 * 32 + block % 4
    else:
        down = row * blocks
        across = block
    return down[:, None] + across[None, :]


@triton.jit
def tile_of_program(columns: tl.tensor, ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """This program's 64-bit rows and its first column, in a flat grid: only the first axis is long enough."""
    across = tl.cdiv(columns, COLUMNS)
    return (tl.program_id(0) // across).to(tl.int64) * ROWS + tl.arange(0, ROWS), tl.program_id(0) % across * COLUMNS


def grid_of_tiles(shape: Sequence[int], tile_rows: int, tile_columns: int) -> tuple[int]:
    rows, columns = shape
    return (-(-rows // tile_rows) * -(-columns // tile_columns),)


@triton.jit(do_not_specialize=["rows", "padded_rows"])
def interleave_scales(
    linear: tl.tensor, tiled: tl.tensor, rows: tl.tensor, padded_rows: tl.tensor, blocks: tl.tensor
) -> None:
    """Each matrix of a batch is padded by itself."""
    row, first = tile_of_program(blocks, 128, 16)
    block = first + tl.arange(0, 16)
    matrix, own_row = row // padded_rows, row % padded_rows
    real = (own_row < rows)[:, None] & (block < blocks)[None, :]
    scales = tl.load(linear + ((matrix * rows + own_row) * blocks)[:, None] + block[None, :], real, 0)
    tl.store(tiled + scale_offsets(row, block, blocks, LAYOUT_128X4), scales, (block < tl.cdiv(blocks, 4) * 4)[None, :])


def interleave(linear: Tensor, tiled: Tensor) -> None:
    matrices, rows, blocks = linear.shape
    padded_rows, _ = scale_shape(rows, blocks, SfLayout.layout_128x4)
    with torch.cuda.device_of(linear):
        grid = grid_of_tiles((matrices * padded_rows, blocks), 128, 16)
        interleave_scales[grid](linear.contiguous(), tiled, rows, padded_rows, blocks, enable_fp_fusion=True)
