"""How persistent programs share the work, found on the device from `kv_indptr` alone.

A *tile* is one KV head with some of its query heads. For each tile, the requests are laid end to
end as cells: an anchor, one cell for each token, and padding that stands for the cost of finishing a
request. Each program takes an equal share of consecutive cells, which may cover several *segments*.

Under Lean, a segment ends with its request or with the share. The program with a request's anchor owns it. If
that program cannot finish it, it leaves its part in split 0 of the caller's scratch and records how many programs
follow; each of those leaves its part in its own row of Lean's scratch. Where a part costs much, the owner
of a short request takes all of it.

Under split-K, a segment is a chunk, whose bounds depend on its request alone. It goes to the program whose share
holds its middle.

A second launch merges the parts in order, so no program waits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

TILE_HEADS = tl.constexpr(16)  # in a row of the scratch that SGLang allocates
_INVERSE_BITS = tl.constexpr(30)
CHUNK_UNIT = tl.constexpr(32)
INVARIANT_CHUNK = tl.constexpr(512)  # under batch invariance, unless the request is short or very long
LEAST_INVARIANT_CHUNK = tl.constexpr(128)


class Tiling(NamedTuple):
    heads: int  # the most query heads in a tile
    kv_heads: int = 1  # with several, the kernels take them for one KV head with all of their query heads
    request_cells: int = 64  # the anchor and the padding
    least_share: int = 128  # a smaller part of Lean's costs more to merge than it saves
    whole_tokens: int | None = None  # Lean cuts no request that has at most so many, if the average one does too


def divide_programs(programs: int, tiles: int, batch: int) -> tuple[int, int]:
    """How many programs to launch, and how many of them serve each tile, or 1 if they straddle tiles.

    When every tile has the same programs, all KV heads of a token are read at about the same time,
    which suits the memory's pages. That is worth leaving a few programs idle. So is a count that suits the
    batch: requests of one length are then cut no more often than they must be.
    """
    per_tile = programs // tiles
    fewer = range(per_tile, per_tile - per_tile // 25 - 1, -1)
    per_tile = next((n for n in fewer if n and (batch % n == 0 or n in (2 * batch, 3 * batch))), per_tile)
    return (per_tile * tiles, per_tile) if 10 * per_tile * tiles >= 9 * programs else (programs, 1)


def inverse_of(programs: int) -> int:
    """A multiplier that divides by `programs` in fewer instructions. It errs upwards, and only on millions of cells."""
    return -(-(1 << _INVERSE_BITS.value) // programs)


class Work(NamedTuple):
    """What the host knows of a schedule."""

    start: Any  # the first request
    stop: Any
    tiles: Any
    tile_heads: Any
    per_tile: Any = 1  # see `divide_programs`
    inverse: Any = 0  # see `inverse_of`
    request_cells: Any = 0
    least_share: Any = 0
    whole_tokens: Any = None  # a request of at most so many is in one piece
    are_few: Any = 0  # whether Lean's merge visits every request, rather than every program
    chunks: Any = None  # the most for one request; None under Lean
    counts: Any = None  # the caller's chunks for each request; None under batch invariance, where the length decides
    short_chunks: Any = None  # under batch invariance, how many a request may have before they reach the usual size
    bounds: Any = None  # if a call goes in rounds, where this one's `start` and `stop` lie


class Schedule(NamedTuple):
    indptr: Any
    work: Work
    span: Any  # cells for each tile
    share: Any


class Segment(NamedTuple):
    tile: Any
    request: Any
    begin: Any  # the request's place in kv_indices
    length: Any  # the request's tokens
    anchor: Any  # its cell, counted from this program's first
    first: Any  # of the request's tokens
    last: Any  # one past the segment's last
    row: Any  # for a chunk, this and the next give its place in `attn_logits`
    split: Any


@triton.jit
def chunk_tokens(work: Work, request: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Clamping the count to the scratch means that no token is dropped."""
    if work.counts is None:
        if_short = tl.minimum(tl.maximum(tl.cdiv(length, work.short_chunks), LEAST_INVARIANT_CHUNK), INVARIANT_CHUNK)
        return tl.cdiv(tl.maximum(tl.cdiv(length, work.chunks), if_short), CHUNK_UNIT) * CHUNK_UNIT
    else:
        count = tl.minimum(tl.maximum(tl.load(work.counts + request), 1), work.chunks)
        return tl.maximum(tl.cdiv(tl.cdiv(length, count), CHUNK_UNIT), 1) * CHUNK_UNIT


@triton.jit
def row_of_chunks(indptr: tl.tensor, work: Work, request: tl.tensor) -> tl.tensor:
    """Where in `attn_logits` a request's first chunk lies.

    Under batch invariance each chunk has a row. Both bounds leave room for all the earlier ones without counting them.
    """
    if work.counts is None:
        earlier, tokens = request - work.start, tl.load(indptr + request) - tl.load(indptr + work.start)
        return tl.minimum(tokens // INVARIANT_CHUNK + earlier * work.short_chunks, earlier * work.chunks)
    else:
        return request


@triton.jit
def read_bounds(work: Work) -> tuple[Any, Any]:
    """A round's `start` and `stop`, which may be equal."""
    return tl.load(work.bounds), tl.load(work.bounds + 1)


@triton.jit
def _begin_of(indptr: tl.tensor, request: tl.tensor, exists: tl.tensor = None) -> tl.tensor:
    """`indptr[request]`. Requests of one length need no table, and `indptr` is then that length."""
    if not indptr.dtype.is_ptr():
        return indptr * request
    elif exists is None:
        return tl.load(indptr + request)
    else:
        return tl.load(indptr + request, exists, 0)


@triton.jit
def length_of(indptr: tl.tensor, request: tl.tensor) -> tl.tensor:
    if indptr.dtype.is_ptr():
        return tl.load(indptr + request + 1) - tl.load(indptr + request)
    else:
        return indptr


@triton.jit
def _stays_whole(schedule: Schedule, length: tl.tensor) -> tl.tensor:
    """Only among other short requests. Among long ones there is a merge anyway, and even shares matter more."""
    indptr, work = schedule.indptr, schedule.work
    tokens = _begin_of(indptr, work.stop) - _begin_of(indptr, work.start)
    return (length <= work.whole_tokens) & (tokens <= (work.stop - work.start).to(tl.int64) * work.whole_tokens)


@triton.jit
def _segment(schedule: Schedule, tile: tl.tensor, request: tl.tensor, anchor: tl.tensor) -> Segment:
    """The first that this program may have of a request."""
    begin = _begin_of(schedule.indptr, request)
    length = length_of(schedule.indptr, request)
    if schedule.work.chunks is None:
        first = tl.maximum(-anchor - 1, 0).to(tl.int32)
        last = tl.minimum(schedule.share - anchor - 1, length).to(tl.int32)
        if schedule.work.whole_tokens is not None:
            last = tl.where(_stays_whole(schedule, length), length, last)
        row, split = request * 0, request * 0
    else:
        size = chunk_tokens(schedule.work, request, length)
        passed = tl.minimum(tl.maximum(size // 2 - 1 - anchor, 0), tl.maximum(length - 1, 0)).to(tl.int32)
        row, split = row_of_chunks(schedule.indptr, schedule.work, request), passed // size
        first = split * size
        last = first + tl.minimum(size, length - first)
    return Segment(tile, request, begin, length, anchor, first, last, row, split)


@triton.jit
def _next_request(schedule: Schedule, segment: Segment) -> Segment:
    wraps = segment.request + 1 == schedule.work.stop
    tile = segment.tile + wraps.to(tl.int32)
    tile_start = tile * schedule.span - tl.program_id(0) * schedule.share
    anchor = tl.where(wraps, tile_start, segment.anchor + segment.length + schedule.work.request_cells)
    return _segment(schedule, tile, tl.where(wraps, schedule.work.start, segment.request + 1), anchor)


@triton.jit
def next_segment(schedule: Schedule, segment: Segment) -> Segment:
    if schedule.work.chunks is not None and segment.last < segment.length:
        tile, request, begin, length, anchor, first, last, row, split = segment
        size = tl.minimum(last - first, length - last)
        segment = Segment(tile, request, begin, length, anchor, last, last + size, row, split + 1)
    else:
        segment = _next_request(schedule, segment)
    return segment


@triton.jit
def divide_cells(indptr: tl.tensor, work: Work) -> Any:
    """A schedule's span and share."""
    least = work.least_share if work.chunks is None else CHUNK_UNIT
    tokens = _begin_of(indptr, work.stop) - _begin_of(indptr, work.start)
    cells = tokens.to(tl.int64) + (work.stop - work.start).to(tl.int64) * work.request_cells
    share = tl.maximum(((cells * work.tiles - 1) * work.inverse >> _INVERSE_BITS) + 1, least)
    return tl.where(work.per_tile > 1, share * work.per_tile, cells), share


@triton.jit
def _middle(segment: Segment) -> tl.tensor:
    return segment.anchor + segment.first + (segment.last - segment.first) // 2


@triton.jit
def anchor_of(indptr: tl.tensor, work: Work, request: tl.tensor, exists: tl.tensor = None) -> tl.tensor:
    """Its cell, counted from its tile's first."""
    tokens = _begin_of(indptr, request, exists) - _begin_of(indptr, work.start)
    return tokens + (request - work.start).to(tl.int64) * work.request_cells


@triton.jit
def first_segment(schedule: Schedule, lanes: tl.tensor) -> Segment:
    """`lanes` counts from 0 to any power of two."""
    indptr, work = schedule.indptr, schedule.work
    start = tl.program_id(0) * schedule.share
    tile = (start // schedule.span).to(tl.int32)
    cell, request = start - tile * schedule.span, work.start
    if work.start + 1 < work.stop:
        passed = lanes * 0
        for first in range(work.start + 1, work.stop, lanes.shape[0]):
            later = first + lanes
            passed += ((later < work.stop) & (anchor_of(indptr, work, later, later < work.stop) <= cell)).to(tl.int32)
        request += tl.sum(passed, 0)
    anchor = anchor_of(indptr, work, request) - cell
    segment = _segment(schedule, tile, request, anchor)
    reach = segment.length
    if work.whole_tokens is not None:
        reach = tl.where(_stays_whole(schedule, reach), 0, reach)
    # This program may start after all of that request's work.
    if (segment.anchor + reach if work.chunks is None else _middle(segment)) < 0:
        segment = _next_request(schedule, segment)
    return segment


@triton.jit
def is_live(schedule: Schedule, segment: Segment) -> tl.tensor:
    cell = segment.anchor if schedule.work.chunks is None else _middle(segment)
    return (cell < schedule.share) & (segment.tile < schedule.work.tiles)


@triton.jit
def heads_of(tile: tl.tensor, group: tl.tensor, tile_heads: tl.tensor) -> Any:
    """The tile's KV head, its first query head, and how many it has. A tile never spans two KV heads."""
    kv_head, skipped = tile, tile * 0
    if group > tile_heads:
        per_group = (group + tile_heads - 1) // tile_heads
        kv_head, skipped = tile // per_group, tile % per_group * tile_heads
    return kv_head, kv_head * group + skipped, tl.minimum(group - skipped, tile_heads)
