"""One tile of the product, over all of the depth or one split of it."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided, address
from ...quantization.decoder import Source
from ..results import Output, load_terms
from ..schedule import steps_of_split, tile_in_bands
from ..widen import MISSING_FACTOR, STEP
from . import layouts
from .layouts import COLUMNS
from .stages import copies_of, new_stages, rows_of_tile
from .sums import sums_of_tile


@gluon.jit
def _finished(sums: tensor, output: Output, first_column: tensor) -> tensor:
    column = first_column + gl.arange(0, sums.shape[0], gl.SliceLayout(1, sums.type.layout))[:, None]
    factor, bias = load_terms(output.target, column, output.columns, MISSING_FACTOR)
    return (sums * factor + bias).to(output.target.out.data.dtype.element_ty)


@gluon.jit(do_not_specialize=["x", "weights", "depth"])
def multiply_warp_tile(
    x: Strided, weights: Source, output: Output, depth: tensor, TILE: constexpr, ALIGNMENT: constexpr
) -> None:
    """Each split has its own rows of the output."""
    DEPTH: constexpr = TILE.steps * STEP
    BITS: constexpr = output.target.out.data.dtype.element_ty.primitive_bitwidth
    STORED: constexpr = layouts.stored(TILE.parts, BITS, gl.num_warps())
    rows, columns, split = output.rows, output.columns, gl.program_id(1)
    row_tile, column_tile = tile_in_bands(gl.program_id(0), gl.cdiv(rows, TILE.rows), gl.cdiv(columns, COLUMNS))
    first_row, first_column = row_tile * TILE.rows, column_tile * COLUMNS
    first, last = steps_of_split(split, gl.num_programs(1), gl.cdiv(depth, DEPTH))
    stages = new_stages(x.data.dtype.element_ty, TILE)
    starts = address(x, (gl.minimum(first_row + rows_of_tile(TILE), rows - 1),))
    copies = copies_of(stages, starts, weights, first_column, columns, depth, ALIGNMENT)
    sums = sums_of_tile(stages, copies, first * DEPTH, gl.minimum(last * DEPTH, depth), TILE, ALIGNMENT)

    if TILE.parts == 1:  # rounded first, half as many bytes change threads
        values = gl.convert_layout(_finished(gl.sum(sums, 0), output, first_column), gl.SliceLayout(0, STORED))
    else:
        values = _finished(gl.sum(gl.convert_layout(sums, STORED), 0), output, first_column)
    column = first_column + gl.arange(0, COLUMNS, gl.SliceLayout(1, values.type.layout))[:, None]
    row = first_row + gl.arange(0, TILE.rows, gl.SliceLayout(0, values.type.layout))[None, :]
    gl.store(address(output.target.out, (split * rows + row,)) + column, values, (column < columns) & (row < rows))
