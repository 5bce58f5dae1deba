"""NVFP4 back to floating point."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Matrix
from .numbers import widen_e2m1, widen_e4m3
from .scales import grid_of_tiles, scale_offsets, tile_of_program

_TILE_ROWS, _TILE_DEPTH = 16, 256


@triton.jit
def load_values(
    data: tl.tensor, row_stride: tl.tensor, scales: tl.tensor, row: tl.tensor, rows: tl.tensor,
    first: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, LAYOUT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """A `Matrix`'s values in DEPTH columns from `first`, and zero outside it.

    A code times its scale has six significant bits, and comes as an exact float16. Padding is never read.
    """
    starts, real = data + row[:, None] * row_stride, (row < rows)[:, None]
    if scales is None:
        column = first + tl.arange(0, DEPTH)[None, :]
        values = tl.load(starts + column, real & (column < depth), 0.0)
    else:
        ROWS: tl.constexpr = row.shape[0]
        BLOCKS: tl.constexpr = DEPTH // 16
        block = first // 16 + tl.arange(0, BLOCKS)
        real = real & (block < depth // 16)[None, :]
        scale = widen_e4m3(tl.load(scales + scale_offsets(row, block, depth // 16, LAYOUT), real, 0))[:, :, None]
        pairs = tl.load((starts + block[None, :] * 8)[:, :, None] + tl.arange(0, 8), real[:, :, None], 0)
        values = tl.join(widen_e2m1(pairs) * scale, widen_e2m1(pairs >> 4) * scale).reshape(ROWS, DEPTH)
    return values


@triton.jit(do_not_specialize=["rows", "factor_stride"])
def decode_tile(
    codes: tl.tensor, row_stride: tl.tensor, scales: tl.tensor, factors: tl.tensor, factor_stride: tl.tensor,
    out: tl.tensor, rows: tl.tensor, depth: tl.tensor, LAYOUT: tl.constexpr, ROWS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row, first = tile_of_program(depth, ROWS, DEPTH)
    values = load_values(codes, row_stride, scales, row, rows, first, depth, DEPTH, LAYOUT)
    if factors is not None:
        values = values.to(tl.float32) * tl.load(factors + row * factor_stride, row < rows, 0.0)[:, None]
    column = first + tl.arange(0, DEPTH)[None, :]
    tl.store(out + row[:, None] * depth + column, values, (row < rows)[:, None] & (column < depth))


def stride_of(factors: Tensor | None) -> int:
    """Of one factor for each row, or of one for all."""
    return 0 if factors is None or factors.numel() == 1 else factors.stride(0)


def decode(matrix: Matrix, dtype: torch.dtype, factors: Tensor | None = None) -> Tensor:
    out = matrix.data.new_empty((matrix.rows, matrix.depth), dtype=dtype)
    if out.numel():
        with torch.cuda.device_of(out):
            decode_tile[grid_of_tiles(out.shape, _TILE_ROWS, _TILE_DEPTH)](
                matrix.data, matrix.data.stride(0), matrix.scales, factors, stride_of(factors), out, *out.shape,
                matrix.layout, _TILE_ROWS, _TILE_DEPTH, enable_fp_fusion=True,
            )  # fmt: skip
    return out
