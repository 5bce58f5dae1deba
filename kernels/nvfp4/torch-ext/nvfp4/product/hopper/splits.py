# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""The float32 sums of split tiles. They lie in memory as in registers, so that a warp writes whole lines.

A split has [rows / 8] bands, each of [warp, column % 8, row // 2, column // 8, row % 2].
"""

import triton
import triton.language as tl
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import address
from ..results import Output, load_terms
from ..widen import MISSING_FACTOR
from .fragments import LINES
from .jobs import Job, Work, place_of_tile
from .products import BAND_ROWS, as_matrix

_BAND = constexpr(BAND_ROWS.value * LINES.value)


@gluon.jit
def store_partial(sums: gl.tuple, job: Job, partials: tensor, rows: tensor) -> None:
    STORED: constexpr = gl.BlockedLayout([4], [32], [8], [0])
    starts = partials + job.partial * (len(sums) // 2 * _BAND) + gl.arange(0, _BAND, STORED)
    for band in gl.static_range(len(sums) // 2):
        # From [warp, column // 8, column % 8, row // 2, row % 2].
        values = as_matrix(sums[2 * band : 2 * band + 2]).reshape(8, 2, 8, 4, 2).permute(0, 2, 3, 1, 4).reshape(_BAND)
        values = gl.convert_layout(values, STORED, assert_trivial=True)
        gl.store(starts + band * _BAND, values, band * BAND_ROWS < rows - job.row)


@triton.jit(do_not_specialize=["work", "tile_rows"])
def add_partials(partials: tl.tensor, output: Output, work: Work, tile_rows: tl.tensor) -> None:
    """One band of one tile, in a fixed order, so that results repeat bit for bit."""
    tile, band = tl.program_id(1), tl.program_id(0)
    row_tile, column_tile = place_of_tile(work, work.whole_tiles + tile)
    first_row, first_column = row_tile * tile_rows + band * BAND_ROWS, column_tile * LINES
    row, column = first_row + tl.arange(0, BAND_ROWS)[:, None], first_column + tl.arange(0, LINES)[None, :]
    starts = partials + tile * work.splits * tile_rows * LINES + band * _BAND + tl.arange(0, _BAND)
    factor, bias = load_terms(output.target, column, output.columns, MISSING_FACTOR)
    tl.extra.cuda.gdc_wait()
    sums = tl.zeros([_BAND], tl.float32)
    for batch in range(0, work.splits, 8):
        for i in tl.static_range(8):  # eight loads in flight
            is_written = (batch + i < work.splits) & (first_row < output.rows)
            sums += tl.load(starts + (batch + i) * tile_rows * LINES, is_written, 0.0)
    sums = sums.reshape(8, 8, 4, 2, 2).permute(2, 4, 0, 3, 1).reshape(BAND_ROWS, LINES)
    is_real = (row < output.rows) & (column < output.columns)
    tl.store(address(output.target.out, (row,)) + column, sums * factor + bias, is_real)
