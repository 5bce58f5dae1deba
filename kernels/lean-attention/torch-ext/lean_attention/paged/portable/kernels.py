"""Writing new tokens into pages, and turning a block table into `kv_indptr` and `kv_indices`."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address


class Table(NamedTuple):
    rows: Strided
    lengths: Any  # before the new tokens; negative for padding
    new: Any
    capacity: Any  # the tokens that a row has room for
    pages: Any  # in the cache


class Window(NamedTuple):
    """A query's reach. Both sides are finite: no limit is given as the capacity."""

    queries: Any  # for each sequence
    left: Any
    right: Any


@triton.jit
def _copy_row(source: tl.tensor, target: tl.tensor, exists: tl.tensor, DIM: tl.constexpr) -> None:
    for first in tl.static_range(0, DIM, 128):
        channel = first + tl.arange(0, 128)
        inside = exists & (channel < DIM)
        tl.store(target + channel, tl.load(source + channel, inside), inside)


@triton.jit(do_not_specialize=["table"])
def append_tokens(
    table: Table,
    k: Strided,
    v: Strided,
    k_cache: Strided,
    v_cache: Strided,
    PAGE_SIZE: tl.constexpr,
    DIM: tl.constexpr,
    VALUE_DIM: tl.constexpr,
) -> None:
    """A program writes one KV head of one token, unless the token has no page."""
    sequence, token, head = tl.program_id(0) // table.new, tl.program_id(0) % table.new, tl.program_id(1)
    cached = tl.load(table.lengths + sequence)
    position = cached.to(tl.int64) + token
    has_entry = (cached >= 0) & (position < table.capacity)
    page = tl.load(address(table.rows, (sequence,)) + position // PAGE_SIZE, has_entry, -1)
    exists, source, target = (
        (page >= 0) & (page < table.pages),
        (sequence, token, head),
        (page, position % PAGE_SIZE, head),
    )
    _copy_row(address(k, source), address(k_cache, target), exists, DIM)
    _copy_row(address(v, source), address(v_cache, target), exists, VALUE_DIM)


@triton.jit
def _seen_tokens(table: Table, window: Window, request: tl.tensor, exists: tl.tensor) -> Any:
    """The first token that a query sees, and how many. The count is at most the capacity, and the window's size."""
    cached = tl.load(table.lengths + request // window.queries, exists, -1).to(tl.int64)
    length = tl.where(cached < 0, 0, tl.minimum(cached + table.new, table.capacity))
    position = length - window.queries + request % window.queries
    first, stop = tl.maximum(position - window.left, 0), tl.minimum(position + window.right + 1, length)
    return first.to(tl.int32), tl.maximum(stop - first, 0).to(tl.int32)


@triton.jit(do_not_specialize=["table", "window", "page_step"])
def list_slots(
    table: Table,
    window: Window,
    page_step: tl.tensor,
    indptr: tl.tensor,
    indices: tl.tensor,
    PAGE_SIZE: tl.constexpr,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Each query token is a request. Its programs add up the earlier requests themselves, so none waits for another."""
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    request, lanes = tl.program_id(0), tl.arange(0, BLOCK)
    first, count = _seen_tokens(table, window, request, request >= 0)
    share = tl.program_id(1) * BLOCK
    if (share == 0) | (share < count):
        counts = lanes * 0
        for start in range(0, request, BLOCK):
            counts += _seen_tokens(table, window, start + lanes, start + lanes < request)[1]
        begin = tl.sum(counts, 0)
        tl.store(indptr + request + 1, begin + count, share == 0)
        tl.store(indptr, 0, (share == 0) & (request == 0))
        row = address(table.rows, (request // window.queries,))
        for start in range(share, count, tl.num_programs(1) * BLOCK):
            listed = start + lanes
            token = first + listed
            page = tl.load(row + token // PAGE_SIZE, listed < count, 0)
            page = tl.minimum(tl.maximum(page, 0), table.pages - 1)
            tl.store(indices + begin + listed, page.to(tl.int64) * page_step + token % PAGE_SIZE, listed < count)
