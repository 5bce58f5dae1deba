"""Which program attends to which key blocks.

The grid is (tiles of 64 heads, workers). A worker's programs walk the same keys together, so L2
serves all but one of them. With many queries, workers take whole ones in turn. With few, the
queries are laid end to end as cells, `overhead` empty ones and then one per key block, and each
worker takes `share` consecutive cells. It then leaves at most two partial results: one for the
query that it joined midway, and one for the query that it began and did not finish.
Batch-invariant calls round those shares to `pieces`.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import cdiv
from ..._runtime.ptx import run, running_sum, uniform
from .pieces import LONGEST_AXIS, piece_length
from .sources import count_blocks, kept_keys
from .variant import BY_TABLE

MAX_SPLIT_QUERIES = constexpr(1024)  # one vector; beyond it, whole sparse queries balance well enough
MIN_SHARE = constexpr(2)

# In the time of one key block: starting and storing a segment; storing and merging partial results.
SEGMENT_COST = 1
MERGE_COST = 4


class Division(NamedTuple):
    workers: int
    splits: bool
    share: int = 0  # found on the device where lengths decide it
    overhead: int = 0
    parts: int = 0  # of each query, if every worker has exactly one


def divide_whole(queries: int, workers: int) -> Division:
    return Division(min(workers, queries), splits=False)


def divide(queries: int, blocks: int, has_lengths: bool, workers: int) -> Division:
    """Choose the quickest division of `queries` queries, of at most `blocks` key blocks each."""
    if workers == 1 or queries > MAX_SPLIT_QUERIES.value or blocks <= MERGE_COST:
        return divide_whole(queries, workers)
    if has_lengths:
        return Division(workers, True, 0, SEGMENT_COST)
    cells = queries * (blocks + SEGMENT_COST)
    share = max(cdiv(cells, workers), MIN_SHARE.value)
    costs = [
        (cdiv(queries, workers) * (blocks + SEGMENT_COST), divide_whole(queries, workers)),
        # Most workers start one more segment than their cells account for, and store two partial results.
        (share + (2 * SEGMENT_COST + MERGE_COST), Division(cdiv(cells, share), True, share, SEGMENT_COST)),
    ]
    if 2 * queries <= workers:
        # Padding each query to whole shares gives every worker a single segment.
        share = max(cdiv(blocks, workers // queries), MIN_SHARE.value)
        parts = cdiv(blocks, share)
        padded = Division(queries * parts, True, share, parts * share - blocks, parts)
        costs.append((share + (SEGMENT_COST + MERGE_COST), padded))
    return min(costs, key=lambda each: each[0])[1]


def divide_dense(queries: int, blocks: int, workers: int) -> Division:
    """One request may outweigh any number of others, so no batch is too large to split."""
    if workers > 1 and blocks > MERGE_COST:
        return Division(workers, True, 0, SEGMENT_COST)
    return divide_uneven(queries, blocks, workers)


def divide_uneven(queries: int, blocks: int, workers: int) -> Division:
    """With a worker for each long query, the GPU's own scheduler evens out their lengths."""
    return divide_whole(queries, LONGEST_AXIS if blocks > MERGE_COST else workers)


def divide_pieces(queries: int, blocks: int, pieces: int, has_lengths: bool, workers: int) -> Division:
    if has_lengths:
        return Division(workers, True, 0, SEGMENT_COST)
    length, each = cdiv(blocks, pieces), cdiv(queries * pieces, workers)
    return Division(cdiv(queries * pieces, each), True, each * length, pieces * length - blocks)


class Round(NamedTuple):
    bounds: tensor  # where its queries start and stop, and its number of entries in `merges`
    places: tensor  # [queries]: the number of each one's first piece in scratch


class Pieces(NamedTuple):
    most: tensor
    round: gl.tuple = ()  # none, if scratch has room for `most` of every query's; or one


class Schedule(NamedTuple):
    queries: tensor  # in a round, where that stops
    share: tensor
    overhead: tensor
    merges: tensor  # [min(queries, workers), 3]: a query, its first worker, how many more follow
    pieces: gl.tuple = ()  # none or one; with it, `merges` has room for each query and counts its pieces


class Place(NamedTuple):
    """Where a worker starts, and where it stops, counting that query's blocks and on through later cells."""

    query: tensor
    first: tensor
    stop: tensor


@gluon.jit
def _record(schedule: Schedule, entry: tensor, query: tensor, first: tensor, followers: tensor) -> None:
    first_tile = gl.program_id(0) == 0
    gl.store(schedule.merges + 3 * entry, query, mask=first_tile)
    gl.store(schedule.merges + 3 * entry + 1, first, mask=first_tile)
    gl.store(schedule.merges + 3 * entry + 2, followers, mask=first_tile)


@gluon.jit
def _cells(schedule: Schedule, scopes: gl.tuple, tokens: tensor, first: tensor, VARIANT: constexpr) -> tensor:
    """Of each query in the vector that starts at `first`."""
    number = first + gl.arange(0, MAX_SPLIT_QUERIES, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    blocks = count_blocks(kept_keys(scopes, gl.minimum(number, schedule.queries - 1) // tokens, VARIANT))
    return gl.where(number < schedule.queries, blocks + schedule.overhead, 0)


@gluon.jit
def _find_place(schedule: Schedule, scopes: gl.tuple, origin: tensor, tokens: tensor, VARIANT: constexpr) -> gl.tuple:
    """The share, and this worker's place among the cells, which start with those of query `origin`."""
    IN_PIECES: constexpr = len(schedule.pieces) == 1
    ANY_BATCH: constexpr = IN_PIECES or VARIANT.lookup == BY_TABLE
    share = schedule.share
    if share == 0:
        each = _cells(schedule, scopes, tokens, origin, VARIANT)
        totals = each
        if ANY_BATCH:
            for first in range(origin + MAX_SPLIT_QUERIES, schedule.queries, MAX_SPLIT_QUERIES):
                totals += _cells(schedule, scopes, tokens, first, VARIANT)
        share = uniform(gl.maximum(gl.cdiv(gl.sum(totals, 0), gl.num_programs(1)), MIN_SHARE))
        query, start = origin, gl.program_id(1) * share
        if ANY_BATCH:
            while (query + MAX_SPLIT_QUERIES < schedule.queries) and (gl.sum(each, 0) <= start):
                query, start = query + MAX_SPLIT_QUERIES, start - gl.sum(each, 0)
                each = _cells(schedule, scopes, tokens, query, VARIANT)
        passed = running_sum(each) <= start
        query = uniform(query + gl.sum(passed.to(gl.int32), 0))
        start = uniform(start - gl.sum(gl.where(passed, each, 0), 0))
    else:
        cells = count_blocks(kept_keys(scopes, 0, VARIANT)) + schedule.overhead
        query = origin + gl.program_id(1) * share // cells
        start = gl.program_id(1) * share % cells
    start -= schedule.overhead

    place = Place(query, gl.maximum(start, 0), start + share)
    if IN_PIECES:
        blocks = count_blocks(kept_keys(scopes, gl.minimum(query, schedule.queries - 1) // tokens, VARIANT))
        length = piece_length(blocks, schedule.pieces[0].most)
        place = _place_after(schedule, place, gl.cdiv(place.first, length) * length, blocks)
    elif schedule.queries > gl.num_programs(1):
        _record(schedule, gl.program_id(1), 0, gl.program_id(1), 0)  # in case this worker begins no query
    return share, place


@gluon.jit
def _place_after(schedule: Schedule, place: Place, last: tensor, blocks: tensor) -> Place:
    """Where a worker goes on once it has passed so many of the query's blocks."""
    ends = last >= blocks
    stop = place.stop - gl.where(ends, blocks + schedule.overhead, 0)
    return Place(place.query + ends.to(gl.int32), gl.where(ends, 0, last), stop)


@gluon.jit
def _record_piece(schedule: Schedule, query: tensor, first: tensor, blocks: tensor, heads: tensor) -> gl.tuple:
    """As `_record_split`; return where the piece ends, and its target."""
    most, round_ = schedule.pieces[0]
    length = piece_length(blocks, most)
    first_piece = first_piece_of(schedule.pieces[0], query)
    if len(round_) == 0 and first == 0:
        _record(schedule, query, query, first_piece, (blocks - 1) // length)
    unit = (first_piece + first // length) * gl.cdiv(heads, 16) + 4 * gl.program_id(0)
    target = gl.where(length == blocks, 2 * query, 2 * unit + 1)
    # A shuffle would wait for the place, which is not needed before the piece's last block.
    return uniform(gl.minimum(first + length, blocks)), target if len(round_) == 1 else uniform(target)


@gluon.jit
def _record_split(schedule: Schedule, query: tensor, first: tensor, last: tensor, blocks: tensor) -> tensor:
    """Tell the merge about a query that this worker begins; return the segment's target."""
    if first == 0:
        # Only a worker's last query can be unfinished, so that one may overwrite the earlier ones.
        entry = gl.where(schedule.queries > gl.num_programs(1), gl.program_id(1), query)
        _record(schedule, entry, query, gl.program_id(1), gl.cdiv(blocks - last, schedule.share))
    part = 2 * (gl.program_id(0) * gl.num_programs(1) + gl.program_id(1)) + (first == 0).to(gl.int32)
    return gl.where(last - first == blocks, 2 * query, 2 * 4 * part + 1)


@gluon.jit
def await_round(pieces: gl.tuple) -> None:
    """For a kernel that starts early in a round: its bounds must be written, and the last one's merge done."""
    if len(pieces) == 1 and len(pieces[0].round) == 1:
        run("griddepcontrol.wait;", "=r", ())


@gluon.jit
def own_queries(pieces: gl.tuple, queries: tensor) -> gl.tuple:
    """Where this launch's start and stop."""
    if len(pieces) == 1 and len(pieces[0].round) == 1:
        bounds = pieces[0].round[0].bounds
        return uniform(gl.load(bounds)), uniform(gl.load(bounds + 1))
    else:
        return gl.to_tensor(0), queries


@gluon.jit
def first_piece_of(pieces: Pieces, query: tensor) -> tensor:
    """Its number in scratch."""
    if len(pieces.round) == 1:
        return gl.load(pieces.round[0].places + query)
    else:
        return query * pieces.most


@gluon.jit
def first_place(schedule: Schedule, scopes: gl.tuple, tokens: tensor, VARIANT: constexpr) -> gl.tuple:
    """The schedule with its share, and where this worker starts."""
    if VARIANT.splits:
        origin, stop = own_queries(schedule.pieces, schedule.queries)
        schedule = Schedule(stop, schedule.share, schedule.overhead, schedule.merges, schedule.pieces)
        share, place = _find_place(schedule, scopes, origin, tokens, VARIANT)
        schedule = Schedule(schedule.queries, share, schedule.overhead, schedule.merges, schedule.pieces)
    else:
        place = Place(gl.program_id(1), gl.to_tensor(0), gl.to_tensor(1))
    return schedule, place


@gluon.jit
def has_segment(schedule: Schedule, place: Place) -> tensor:
    return (place.query < schedule.queries) & (place.stop > (place.first if len(schedule.pieces) == 1 else 0))


@gluon.jit
def begin_segment(schedule: Schedule, place: Place, blocks: tensor, heads: tensor, VARIANT: constexpr) -> gl.tuple:
    """The block at which it stops, and its target."""
    if len(schedule.pieces) == 1:
        last, target = _record_piece(schedule, place.query, place.first, blocks, heads)
    elif VARIANT.splits:
        last = gl.minimum(blocks, place.stop)
        target = _record_split(schedule, place.query, place.first, last, blocks)
    else:
        last, target = blocks, 2 * place.query
    return last, target


@gluon.jit
def next_place(schedule: Schedule, place: Place, last: tensor, blocks: tensor, VARIANT: constexpr) -> Place:
    if len(schedule.pieces) == 1:
        place = _place_after(schedule, place, last, blocks)
    elif VARIANT.splits:
        place = Place(place.query + 1, gl.to_tensor(0), place.stop - (blocks + schedule.overhead))
    else:
        place = Place(place.query + gl.num_programs(1), place.first, place.stop)
    return place
