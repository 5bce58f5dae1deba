# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Each query's keys, made safe, and the kernel that cleans the rest of its row."""

import triton
import triton.language as tl

from .._runtime import Strided, address
from .scoring import Ranges


@triton.jit
def range_of(ranges: Ranges, request: tl.tensor, token: tl.tensor, is_live: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """The first key and the end, which lie within the keys and the row. Without keys both are 0."""
    is_live = is_live & (token < ranges.tokens)
    if FORM.staggers:
        last = tl.load(address(ranges.ends, (request, token * 0)), is_live, 0)
        end = tl.maximum(last, 0) - tl.maximum(ranges.tokens - 1 - token, 0)
    else:
        end = tl.load(address(ranges.ends, (request, token)), is_live, 0)
    start = end * 0
    if FORM.has_starts:
        start = tl.maximum(tl.load(address(ranges.starts, (request, token)), is_live, 0), 0)
    end = tl.maximum(tl.minimum(end, ranges.key_count), 0)
    end = start + tl.minimum(end - start, ranges.columns) if FORM.shifts else tl.minimum(end, ranges.columns)
    return tl.where(start < end, start, 0), tl.where(start < end, end, 0)


@triton.jit
def clean_rows(ranges: Ranges, out: Strided, FORM: tl.constexpr, COLUMNS: tl.constexpr) -> None:
    request, token = tl.program_id(0) // ranges.tokens, tl.program_id(0) % ranges.tokens
    start, end = range_of(ranges, request, token, token >= 0, FORM)
    if FORM.shifts:
        start, end = start * 0, end - start
    row = address(out, (request, token))
    for first in range(tl.program_id(1) * COLUMNS, ranges.columns, tl.num_programs(1) * COLUMNS):
        column = tl.multiple_of(first, COLUMNS) + tl.arange(0, COLUMNS)
        if (first + COLUMNS <= start) | ((first >= end) & (first + COLUMNS <= ranges.columns)):
            tl.store(row + column, float("-inf"))  # with no mask, the stores are wide
        elif (first < start) | (first + COLUMNS > end):
            tl.store(row + column, float("-inf"), ((column < start) | (column >= end)) & (column < ranges.columns))
