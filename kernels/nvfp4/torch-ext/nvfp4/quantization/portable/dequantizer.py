"""NVFP4 back to floating point."""

import triton
import triton.language as tl

from ..decoder import Source, load_values
from ..factors import Factors, load_factors
from ..scales import tile_of_program

TILE_ROWS, TILE_DEPTH = tl.constexpr(16), tl.constexpr(256)


@triton.jit(do_not_specialize=["rows"])
def decode_tile(
    matrix: Source, factors: Factors, out: tl.tensor, rows: tl.tensor, depth: tl.tensor, LAYOUT: tl.constexpr
) -> None:
    row, first = tile_of_program(depth, TILE_ROWS, TILE_DEPTH)
    values = load_values(matrix, row, rows, first, depth, TILE_DEPTH, LAYOUT)
    values = values.to(tl.float32) * load_factors(factors, row[:, None], rows, 0.0)
    column = first + tl.arange(0, TILE_DEPTH)[None, :]
    tl.store(out + row[:, None] * depth + column, values, (row < rows)[:, None] & (column < depth))
