"""NVFP4 back to floating point, also for the products' scratch."""

import triton
import triton.language as tl

from .._runtime import Options, Plan
from .decoder import Source, load_values
from .factors import Factors, load_factors
from .records import Decoding
from .scales import grid_of_tiles, tile_of_program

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


def decode(plan: Plan, call: Decoding) -> None:
    plan.launch(
        decode_tile,
        grid_of_tiles(call.out.shape, TILE_ROWS.value, TILE_DEPTH.value),
        Options(),
        matrix=Source.of(call.matrix),
        factors=Factors.of(call.factors),
        out=call.out,
        rows=call.matrix.rows,
        depth=call.matrix.depth,
        LAYOUT=call.matrix.layout,
    )
