"""The product of two NVFP4 matrices, through `tl.dot_scaled`."""

import triton
import triton.language as tl

from ..._runtime import address
from ...quantization.decoder import Source
from ...quantization.scales import LAYOUT_128X4, scale_offsets
from ..results import Target, finish
from ..schedule import tile_in_bands

TILE, DEPTH = tl.constexpr(128), tl.constexpr(256)
_E2M1 = tl.constexpr("e2m1")


@triton.jit
def _load_packed(
    source: Source, row: tl.tensor, rows: tl.tensor, first: tl.tensor, depth: tl.tensor, LAYOUT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Codes and scales, zero outside the matrix. Padding is never read."""
    real = (row < rows)[:, None]
    pair, block = first // 2 + tl.arange(0, DEPTH // 2), first // 16 + tl.arange(0, DEPTH // 16)
    pairs = tl.load(address(source.data, (row[:, None],)) + pair[None, :], real & (pair < depth // 2)[None, :], 0)
    offsets = scale_offsets(row[:, None], block[None, :], depth // 16, LAYOUT)
    scale = tl.load(source.scales + offsets, real & (block < depth // 16)[None, :], 0)
    return pairs, scale.to(tl.float8e4nv, bitcast=True)


@triton.jit(do_not_specialize=["rows"])
def multiply_scaled_tile(
    x: Source,
    weights: Source,
    target: Target,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    X_LAYOUT: tl.constexpr,
) -> None:
    row_tile, column_tile = tile_in_bands(tl.program_id(0), tl.cdiv(rows, TILE), tl.cdiv(columns, TILE))
    row = row_tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    column = column_tile.to(tl.int64) * TILE + tl.arange(0, TILE)
    sums = tl.zeros([TILE, TILE], tl.float32)
    for first in range(0, depth, DEPTH):
        left, left_scales = _load_packed(x, row, rows, first, depth, X_LAYOUT)
        right, right_scales = _load_packed(weights, column, columns, first, depth, LAYOUT_128X4)
        sums = tl.dot_scaled(left, left_scales, _E2M1, right.T, right_scales, _E2M1, sums)
    values = finish(sums, target, column[None, :], columns)
    real = (row < rows)[:, None] & (column < columns)[None, :]
    tl.store(address(target.out, (row[:, None],)) + column[None, :], values, real)
