"""The product of two NVFP4 matrices, through `tl.dot_scaled`."""

import triton
import triton.language as tl

from ..layouts import Matrix
from ..shared.results import Results, finish
from ..shared.scales import LAYOUT_128X4, scale_offsets
from ..shared.schedule import tile_in_bands

_TILE, _TILE_DEPTH = 128, 256
_E2M1 = tl.constexpr("e2m1")


@triton.jit
def _load_packed(
    codes: tl.tensor, row_stride: tl.tensor, scales: tl.tensor, row: tl.tensor, rows: tl.tensor,
    first: tl.tensor, depth: tl.tensor, DEPTH: tl.constexpr, LAYOUT: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Codes and scales, zero outside the matrix. Padding is never read."""
    real = (row < rows)[:, None]
    pair, block = first // 2 + tl.arange(0, DEPTH // 2), first // 16 + tl.arange(0, DEPTH // 16)
    pairs = tl.load(codes + row[:, None] * row_stride + pair[None, :], real & (pair < depth // 2)[None, :], 0)
    scale = tl.load(scales + scale_offsets(row, block, depth // 16, LAYOUT), real & (block < depth // 16)[None, :], 0)
    return pairs, scale.to(tl.float8e4nv, bitcast=True)


@triton.jit(do_not_specialize=["alpha_stride", "rows"])
def multiply_scaled_tile(
    x: tl.tensor, x_stride: tl.tensor, x_scales: tl.tensor,
    weights: tl.tensor, weight_stride: tl.tensor, weight_scales: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, alpha: tl.tensor, alpha_stride: tl.tensor, bias: tl.tensor,
    rows: tl.tensor, columns: tl.tensor, depth: tl.tensor,
    X_LAYOUT: tl.constexpr, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    row_tile, column_tile = tile_in_bands(tl.program_id(0), tl.cdiv(rows, TILE), tl.cdiv(columns, TILE))
    row = row_tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    column = column_tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, depth, DEPTH):
        left, left_scales = _load_packed(x, x_stride, x_scales, row, rows, first, depth, DEPTH, X_LAYOUT)
        right, right_scales = _load_packed(
            weights, weight_stride, weight_scales, column, columns, first, depth, DEPTH, LAYOUT_128X4
        )
        sums = tl.dot_scaled(left, left_scales, _E2M1, right.T, right_scales, _E2M1, sums)
    values = finish(sums, alpha, alpha_stride, bias, column[None, :], columns)
    real = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(out + row[:, None] * out_stride + column[None, :], values, real)


def multiply(x: Matrix, weights: Matrix, results: Results) -> None:
    multiply_scaled_tile[(-(-x.rows // _TILE) * -(-weights.rows // _TILE),)](
        x.data, x.data.stride(0), x.scales, weights.data, weights.data.stride(0), weights.scales, *results.arguments(),
        x.rows, weights.rows, x.depth, x.layout, _TILE, _TILE_DEPTH, num_warps=8, num_stages=2, enable_fp_fusion=True,
    )  # fmt: skip
