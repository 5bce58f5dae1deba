"""One tile of the product of 16-bit activations, and weights that are 16-bit too or are decoded in the loop."""

import triton
import triton.language as tl

from ..._runtime import address
from ...quantization.decoder import Source, load_values
from ...quantization.scales import LAYOUT_128X4
from ..results import Target, finish
from ..schedule import steps_of_split, tile_in_bands


@triton.jit
def sums_of_tile(x: tl.tuple, weights: tl.tuple, depth: tl.tensor, steps: tl.tuple, DEPTH: tl.constexpr) -> tl.tensor:
    """Each side is a source, the rows to read, and how many it has. `steps` has the first, and the end."""
    # Transposed, since on Hopper only the left side of a product can stay in the registers that decode it.
    sums = tl.zeros([weights[1].shape[0], x[1].shape[0]], tl.float32)
    for step in range(steps[0], steps[1]):
        left = load_values(weights[0], weights[1], weights[2], step * DEPTH, depth, DEPTH, LAYOUT_128X4)
        right = load_values(x[0], x[1], x[2], step * DEPTH, depth, DEPTH, LAYOUT_128X4)
        sums = tl.dot(left.to(right.dtype), right.T, sums)
    return sums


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
    steps = steps_of_split(tl.program_id(1), tl.num_programs(1), tl.cdiv(depth, DEPTH))
    sums = sums_of_tile((x, row, rows), (weights, column, columns), depth, steps, DEPTH)
    values = finish(sums, target, column[:, None], columns)
    starts = address(target.out, (tl.program_id(1) * rows + row,))
    tl.store(starts[None, :] + column[:, None], values, (row < rows)[None, :] & (column < columns)[:, None])
