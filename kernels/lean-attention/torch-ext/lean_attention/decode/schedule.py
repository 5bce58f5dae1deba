"""How Lean shares the work, found on the device from `kv_indptr` alone.

A *tile* is one KV head with up to 16 of its query heads. For each tile, the requests are laid end to
end as cells: an anchor, one cell for each token, and padding that stands for the cost of finishing a
request. Each program takes an equal share of consecutive cells, which may cover several *segments*.

The program with a request's anchor owns it. If that program cannot finish it, it leaves its part in
split 0 of the caller's scratch and records how many programs follow; each of those leaves its part in
its own row of Lean's scratch. A second launch merges them in that order, so no program waits.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

TILE_HEADS = tl.constexpr(16)
REQUEST_CELLS = tl.constexpr(64)  # the anchor and the padding
MIN_SHARE = tl.constexpr(128)  # a smaller part costs more to merge than it saves


def divide_programs(programs: int, tiles: int) -> tuple[int, int]:
    """How many programs to launch, and how many of them serve each tile, or 1 if they straddle tiles.

    When every tile has the same programs, all KV heads of a token are read at about the same time,
    which suits the memory's pages. That is worth leaving a few programs idle.
    """
    per_tile = programs // tiles
    return (per_tile * tiles, per_tile) if 10 * per_tile * tiles >= 9 * programs else (programs, 1)


class Work(NamedTuple):
    """What the host knows of a schedule."""

    batch: Any
    tiles: Any
    per_tile: Any  # see `divide_programs`


class Schedule(NamedTuple):
    indptr: Any
    batch: Any
    tiles: Any
    span: Any  # cells for each tile
    share: Any


class Segment(NamedTuple):
    tile: Any
    request: Any
    begin: Any  # the request's place in kv_indices
    length: Any  # the request's tokens
    anchor: Any  # its cell, counted from this program's first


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
def _segment(schedule: Schedule, tile: tl.tensor, request: tl.tensor, anchor: tl.tensor) -> Segment:
    begin = _begin_of(schedule.indptr, request)
    if schedule.indptr.dtype.is_ptr():
        length = tl.load(schedule.indptr + request + 1) - begin
    else:
        length = schedule.indptr
    return Segment(tile, request, begin, length, anchor)


@triton.jit
def next_segment(schedule: Schedule, segment: Segment) -> Segment:
    wraps = segment.request + 1 == schedule.batch
    tile = segment.tile + wraps.to(tl.int32)
    tile_start = tile * schedule.span - tl.program_id(0) * schedule.share
    anchor = tl.where(wraps, tile_start, segment.anchor + segment.length + REQUEST_CELLS)
    return _segment(schedule, tile, tl.where(wraps, 0, segment.request + 1), anchor)


@triton.jit
def first_segment(indptr: tl.tensor, work: Work, lanes: tl.tensor) -> Any:
    """The schedule, and this program's first segment. `lanes` counts from 0 to any power of two."""
    batch, tiles, per_tile = work
    origin = _begin_of(indptr, 0)
    cells = (_begin_of(indptr, batch) - origin).to(tl.int64) + batch.to(tl.int64) * REQUEST_CELLS
    span = tl.maximum((cells + per_tile - 1) // per_tile, MIN_SHARE) * per_tile
    share = tl.maximum((span * tiles + tl.num_programs(0) - 1) // tl.num_programs(0), MIN_SHARE)
    schedule = Schedule(indptr, batch, tiles, span, share)

    start = tl.program_id(0) * share
    tile, cell = (start // span).to(tl.int32), start % span
    passed = lanes * 0
    for first in range(1, batch, lanes.shape[0]):
        later = first + lanes
        anchors = _begin_of(indptr, later, later < batch) - origin + later.to(tl.int64) * REQUEST_CELLS
        passed += ((later < batch) & (anchors <= cell)).to(tl.int32)
    request = tl.sum(passed, 0)
    anchor = _begin_of(indptr, request) - origin + request.to(tl.int64) * REQUEST_CELLS - cell
    segment = _segment(schedule, tile, request, anchor)
    if segment.anchor + segment.length < 0:  # this program starts in the padding
        segment = next_segment(schedule, segment)
    return schedule, segment


@triton.jit
def is_live(schedule: Schedule, segment: Segment) -> tl.tensor:
    return (segment.anchor < schedule.share) & (segment.tile < schedule.tiles)


@triton.jit
def tokens_of(schedule: Schedule, segment: Segment) -> Any:
    """The segment's first token in its request, and one past its last."""
    first = tl.maximum(-segment.anchor - 1, 0)
    return first.to(tl.int32), tl.minimum(schedule.share - segment.anchor - 1, segment.length).to(tl.int32)


@triton.jit
def heads_of(tile: tl.tensor, group: tl.tensor) -> Any:
    """The tile's KV head, its first query head, and how many it has. A tile never spans two KV heads."""
    kv_head, skipped = tile, tile * 0
    if group > TILE_HEADS:
        per_group = (group + TILE_HEADS - 1) // TILE_HEADS
        kv_head, skipped = tile // per_group, tile % per_group * TILE_HEADS
    return kv_head, kv_head * group + skipped, tl.minimum(group - skipped, TILE_HEADS)
