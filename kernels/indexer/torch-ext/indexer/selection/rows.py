"""What every path's kernel is given, and how it finds a row's scores and turns its positions into results."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, Strided, address, unaligned, varying
from .calls import Selection


class Rows(NamedTuple):
    """The fields are those of a `Selection`."""

    scores: Strided
    columns: Any
    lengths: Strided
    starts: Any
    group: Any
    offsets: Any


class Pages(NamedTuple):
    table: Any = None
    shape: Any = None
    size: Any = None
    requests: Any = None
    first_rows: Any = None
    first_pages: Any = None


class Results(NamedTuple):
    out: Strided
    positions: Any
    k: Any
    prefers_high: Any


class Counting(NamedTuple):
    are_ends: bool
    is_absolute: bool


def arguments_of(call: Selection) -> dict[str, Any]:
    """No binary depends on a size, an alignment or a stride between rows."""
    lengths, starts, offsets = map(_loose, (call.lengths, call.starts, call.offsets))
    group = None if call.group is None else varying(call.group)
    pages = Pages()
    if call.table is not None:
        finders = map(_loose, (call.requests, call.first_rows, call.first_pages))
        pages = Pages(_matrix(call.table), *varying((call.table.shape, call.page_size)), *finders)
    k, prefers_high = varying((call.out.shape[1], int(call.prefers_high)))
    return {
        "rows": Rows(_matrix(call.scores), varying(call.scores.shape[1]), lengths, starts, group, offsets),
        "pages": pages,
        "results": Results(_matrix(call.out), _matrix(call.positions), k, prefers_high),
        "COUNTING": Counting(call.are_ends, call.is_absolute),
    }


def _loose(x: Operand | None) -> Any:
    return None if x is None else Strided(unaligned(x), varying(x.strides))


def _matrix(x: Operand | None) -> Any:
    return None if x is None else Strided(unaligned(x), (varying(x.stride(0)), x.stride(1)))


@triton.jit
def _entry(vector: Strided, index: tl.tensor) -> tl.tensor:
    return tl.load(address(vector, (index,)))


@triton.jit
def _row_entry(entries: Strided, row: tl.tensor, group: tl.tensor) -> tl.tensor:
    if len(entries.strides) == 2:
        return tl.load(address(entries, (row // group, row % group)))
    else:
        return _entry(entries, row)


@triton.jit
def _given_length(rows: Rows, row: tl.tensor) -> tl.tensor:
    if rows.group is not None and len(rows.lengths.strides) == 1:
        length = tl.maximum(_entry(rows.lengths, row // rows.group), 0) - (rows.group - 1 - row % rows.group)
    else:
        length = _row_entry(rows.lengths, row, rows.group)
    return tl.maximum(length, 0)


@triton.jit
def _search_request(first_rows: Strided, count: tl.tensor, row: tl.tensor) -> tl.tensor:
    """The last entry that is at most `row`: -1 before the first request, and `count` after the last."""
    low, high = tl.cast(-1, tl.int32), count + 1
    # In decode each request has one row, and the search ends here.
    guess = tl.minimum(row, count)
    following = tl.minimum(row + 1, count)
    if (_entry(first_rows, guess) <= row) & (row < _entry(first_rows, following)):
        low, high = guess, following
    while high - low > 1:
        middle = (low + high) // 2
        has_begun = _entry(first_rows, middle) <= row
        low, high = tl.where(has_begun, middle, low), tl.where(has_begun, high, middle)
    return low


@triton.jit
def _find_pages(rows: Rows, pages: Pages, row: tl.tensor) -> Any:
    """The address of a row's first page number, and how many follow. A row outside the table has none."""
    if pages.requests is not None:
        request = _entry(pages.requests, row)
    elif pages.first_rows is not None:
        request = _search_request(pages.first_rows, pages.shape[0], row)
    elif rows.group is not None:
        request = row // rows.group
    else:
        request = row
    first = tl.cast(0, tl.int32)
    if pages.first_pages is not None:
        first = _entry(pages.first_pages, row)
    is_inside = (request >= 0) & (request < pages.shape[0]) & (first >= 0) & (first < pages.shape[1])
    return address(pages.table, (request, first)), tl.where(is_inside, pages.shape[1] - first, 0)


@triton.jit
def locate(rows: Rows, pages: Pages, row: tl.tensor, COUNTING: tl.constexpr) -> Any:
    """A row's first score, its length, and the origin that `translate` needs. Nothing is out of range."""
    length, start, first_position = _given_length(rows, row), tl.cast(0, tl.int32), tl.cast(0, tl.int32)
    if rows.starts is not None:
        start = tl.minimum(tl.maximum(_row_entry(rows.starts, row, rows.group), 0), rows.columns)
    if COUNTING.are_ends:
        length -= start
    if COUNTING.is_absolute:
        first_position = start
    scores, length = address(rows.scores, (row, start)), tl.minimum(length, rows.columns - start)
    if pages.table is not None:
        page_numbers, count = _find_pages(rows, pages, row)
        length = tl.minimum(length, count.to(tl.int64) * pages.size - first_position).to(tl.int32)
        return scores, tl.maximum(length, 0), (first_position, page_numbers)
    else:
        if rows.offsets is not None:
            first_position += _entry(rows.offsets, row)
        return scores, tl.maximum(length, 0), (first_position,)


@triton.jit
def translate(position: tl.tensor, is_chosen: tl.tensor, pages: Pages, origin: tl.tuple) -> tl.tensor:
    """The result for a position from the row's start, or -1 if it is not chosen or its slot is no natural int32."""
    if pages.table is None:
        return tl.where(is_chosen, origin[0] + position, -1)
    else:
        token, size = (origin[0] + position).to(tl.uint32), pages.size.to(tl.uint32)
        page = tl.load(origin[1] + (token // size).to(tl.int64) * pages.table.strides[1], is_chosen, -1)
        slot = page.to(tl.uint32).to(tl.uint64) * size + token % size
        return tl.where(slot >> 31 == 0, slot.to(tl.int32), -1)
