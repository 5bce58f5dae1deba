"""One tile of the product of 16-bit activations, and weights that are 16-bit too or are decoded in the loop."""

import triton
import triton.language as tl

from ..._runtime import address
from ...quantization.decoder import Source, load_values
from ...quantization.scales import LAYOUT_128X4
from ..results import Target, finish
from ..schedule import steps_of_split, tile_in_bands


@triton.jit(do_not_specialize=["rows"])
def multiply_tile(
    x: Source,
    weights: Source,
    target: Target,
    rows: tl.tensor,
    columns: tl.tensor,
    depth: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    row_tile, column_tile = tile_in_bands(tl.program_id(0), tl.cdiv(rows, ROWS), tl.cdiv(columns, COLUMNS))
    row = row_tile.to(tl.int64) * ROWS + tl.arange(0, ROWS)
    column = column_tile.to(tl.int64) * COLUMNS + tl.arange(0, COLUMNS)
    first_step, last_step = steps_of_split(tl.program_id(1), tl.num_programs(1), tl.cdiv(depth, DEPTH))
    # Transposed, since on Hopper only the left side of a product can stay in the registers that decode it.
    sums = tl.zeros([COLUMNS, ROWS], tl.float32)
    for step in range(first_step, last_step):
        left = load_values(weights, column, columns, step * DEPTH, depth, DEPTH, LAYOUT_128X4)
        right = load_values(x, row, rows, step * DEPTH, depth, DEPTH, LAYOUT_128X4)
        sums = tl.dot(left.to(right.dtype), right.T, sums)
    values = finish(sums, target, column[:, None], columns)
    starts = address(target.out, (tl.program_id(1) * rows + row,))
    tl.store(starts[None, :] + column[:, None], values, (row < rows)[None, :] & (column < columns)[:, None])
