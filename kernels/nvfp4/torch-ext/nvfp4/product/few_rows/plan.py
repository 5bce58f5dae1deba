"""The form of the kernel for few rows, and its launch."""

from typing import NamedTuple

from ..._runtime import Options, Plan, cdiv
from ...layouts import BLOCK, TILE_ROWS
from ..op import Product
from ..results import Output
from ..schedule import count_row_tiles
from ..widen import SPAN
from ..words import alignment_of_codes, in_words
from .kernel import COLUMNS, Loads, multiply_few_rows


class FewRows(NamedTuple):
    rows: int  # of a program
    warps: int
    runs: int = 2
    resident_warps: int = 16  # on a multiprocessor


def count_programs(columns: int) -> int:
    """For one program's rows."""
    return cdiv(columns, TILE_ROWS) * (TILE_ROWS // COLUMNS.value)


def form_of(height: int, each: int, depth: int) -> FewRows:
    """Where a multiprocessor has `each` programs to run."""
    if height == 8 and each > 4:  # with fewer registers, seven programs run at once
        return FewRows(height, 4, runs=1, resident_warps=28)
    return FewRows(height, next((n for n in (16, 8) if each * n <= 16 and n < 2 * cdiv(depth, SPAN.value)), 4))


def launch_few_rows(plan: Plan, call: Product, form: FewRows) -> None:
    x, weights = call.x, call.weights
    plan.launch(
        multiply_few_rows,
        (count_programs(weights.rows), count_row_tiles(x.rows, form.rows)),
        Options(warps=form.warps, registers=2048 // form.resident_warps // 8 * 8),
        x=in_words(x),
        weights=in_words(weights),
        output=Output.of(call.results),
        blocks=weights.depth // BLOCK,
        LOADS=Loads(form.rows, form.runs, alignment_of_codes(weights, x), x.layout, plan.device.capability >= 89),
    )
