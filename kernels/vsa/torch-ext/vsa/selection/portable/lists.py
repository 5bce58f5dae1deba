"""Between masks and lists of block numbers. A program has one row."""

import triton
import triton.language as tl

from ..._runtime import Strided
from ...rows import nth_row

LANES = tl.constexpr(256)


@triton.jit(do_not_specialize=["heads", "rows", "columns", "width"])
def list_marked(
    mask: Strided, indices: tl.tensor, counts: tl.tensor,
    heads: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
) -> None:  # fmt: skip
    """No row may have more than `width` marks."""
    row, lane = tl.program_id(0), tl.arange(0, LANES)
    start = nth_row(mask, row, heads, rows)
    indices += row.to(tl.int64) * width
    count = tl.zeros((), tl.int32)
    for first in range(0, columns, LANES):
        marked = (tl.load(start + first + lane, first + lane < columns, 0) != 0).to(tl.int32)
        tl.store(indices + count + tl.cumsum(marked, 0) - 1, first + lane, marked != 0)
        count += tl.sum(marked, 0)
    tl.store(counts + row, count)
    for first in range(count, width, LANES):
        tl.store(indices + first + lane, -1, first + lane < width)


@triton.jit
def _clamped(count: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(count.to(tl.int64), 0), width).to(tl.int32)


@triton.jit(do_not_specialize=["rows", "columns", "width"])
def mark_listed(
    indices: tl.tensor, counts: tl.tensor, mask: tl.tensor, rows: tl.tensor, columns: tl.tensor, width: tl.tensor,
    TRANSPOSED: tl.constexpr,
) -> None:  # fmt: skip
    """Set entries of a contiguous mask, [heads, rows, columns] or its transpose. Other numbers are skipped."""
    row, lane = tl.program_id(0).to(tl.int64), tl.arange(0, LANES)
    count = width if counts is None else _clamped(tl.load(counts + row), width)
    for first in range(0, count, LANES):
        listed = first + lane < count
        column = tl.load(indices + row * width + first + lane, listed, 0).to(tl.int64)
        offset = (row // rows * columns + column) * rows + row % rows if TRANSPOSED else row * columns + column
        tl.store(mask + offset, 1, listed & (column >= 0) & (column < columns))
