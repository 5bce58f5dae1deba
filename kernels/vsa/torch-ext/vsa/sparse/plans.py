# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Plans: for each block, the rows of the other side that it meets, packed so that padding is never loaded.

Attention works on *tiles* of 64 rows, each made of four *chunks* of 16. A plan is a row of int32:

    header  [contiguous tiles, tiles without a gap, all tiles, unused]
    tiles   four entries each: 2 * the chunk's first row in its head + its real rows

Contiguous tiles come first. Partly filled ones are cut up: their whole chunks follow, then their ragged
chunks, then empty chunks to fill the last tile.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

TILE = tl.constexpr(64)
_HEADER = tl.constexpr(4)
_LANES = tl.constexpr(128)  # so that each of three running counts fits in ten bits


def plan_width(tiles: int) -> int:
    """With room to read three tiles past the last. A multiple of 16, so that no width compiles anew."""
    return (_HEADER.value + 4 * (tiles + 3) + 15) // 16 * 16


class Plans(NamedTuple):
    rows: Any
    width: Any


class Extent(NamedTuple):
    """Of the tensor whose tiles are the programs' own."""

    heads: Any
    tiles: Any  # in a head
    tiles_per_block: Any


class Slab(NamedTuple):
    """The blocks of one launch, which have a plan each."""

    plans: Plans
    first: Any  # counted through all heads
    extent: Extent


class Plan(NamedTuple):
    entries: Any
    contiguous: Any
    gapless: Any
    tiles: Any


@triton.jit
def open_plan(plans: Plans, number: tl.tensor, is_needed: tl.tensor) -> Plan:
    header = plans.rows + number.to(tl.int64) * plans.width
    contiguous, gapless = tl.load(header, is_needed, 0), tl.load(header + 1, is_needed, 0)
    return Plan(header + _HEADER, contiguous, gapless, tl.load(header + 2, is_needed, 0))


@triton.jit
def rows_of_entry(entry: tl.tensor, slot: tl.tensor) -> Any:
    """The row that each of its 16 slots stands for, and whether it is real."""
    return (entry >> 5 << 4) + slot, slot < entry & 31


@triton.jit
def rows_in_tile(plan: Plan, tile: tl.tensor, slot: tl.tensor) -> Any:
    return rows_of_entry(tl.load(plan.entries + 4 * tile + slot // 16), slot % 16)


@triton.jit
def real_rows(sizes: tl.tensor, tile: tl.tensor, tiles_per_block: tl.tensor) -> tl.tensor:
    size = tl.maximum(tl.load(sizes + tile // tiles_per_block), 0)
    return tl.minimum(tl.maximum(size - tile % tiles_per_block * TILE, 0), TILE)


@triton.jit
def _selected_keys(source: tl.tuple, candidate: tl.tensor, inside: tl.tensor) -> Any:
    indices, sizes, tiles_per_block = source
    tile = tl.load(indices + candidate // tiles_per_block, inside, 0) * tiles_per_block + candidate % tiles_per_block
    return tile, tl.where(inside, real_rows(sizes, tile, tiles_per_block), 0)


@triton.jit
def _selecting_queries(source: tl.tuple, candidate: tl.tensor, inside: tl.tensor) -> Any:
    marks, used_rows, tiles_per_block = source
    marked = tl.load(marks + candidate // tiles_per_block, inside, 0) != 0
    return candidate, tl.where(marked, tl.load(used_rows + candidate, inside, 0), 0)


@triton.jit
def _tally(size: tl.tensor) -> tl.tensor:
    """Contiguous tiles, whole chunks and ragged chunks, in ten bits each."""
    return size // TILE | size % TILE // 16 << 10 | (size % 16 != 0).to(tl.int32) << 20


@triton.jit
def _advance(places: tl.tuple, tally: tl.tensor) -> Any:
    return places[0] + 4 * (tally & 1023), places[1] + (tally >> 10 & 1023), places[2] + (tally >> 20)


@triton.jit
def _write_plan(plans: Plans, source: tl.tuple, candidates: tl.tensor, LOOK_UP: tl.constexpr) -> None:
    """LOOK_UP gives each candidate's tile and real rows. One pass sizes the plan's three parts, and one fills them."""
    lane, zero = tl.arange(0, _LANES), tl.zeros((), tl.int32)
    lengths = (zero, zero, zero)
    for first in range(0, candidates, _LANES):
        lengths = _advance(lengths, tl.sum(_tally(LOOK_UP(source, first + lane, first + lane < candidates)[1]), 0))
    whole_end = lengths[0] + lengths[1]
    end = whole_end + lengths[2]

    header = plans.rows + tl.program_id(0).to(tl.int64) * plans.width
    entries = header + _HEADER
    tl.store(header, lengths[0] // 4)
    tl.store(header + 1, whole_end // 4)
    tl.store(header + 2, (end + 3) // 4)
    tl.store(entries + end + tl.arange(0, 4), 0, tl.arange(0, 4) < -end & 3)

    places = (zero, lengths[0], whole_end)
    for first in range(0, candidates, _LANES):
        tile, size = LOOK_UP(source, first + lane, first + lane < candidates)
        tally = _tally(size)
        contiguous_at, whole_at, ragged_at = _advance(places, tl.cumsum(tally, 0) - tally)
        whole_at = tl.where(size == TILE, contiguous_at, whole_at)
        for chunk in tl.static_range(4):
            tl.store(entries + whole_at + chunk, 2 * (tile * TILE + 16 * chunk) + 16, chunk < size // 16)
        tl.store(entries + ragged_at, 2 * (tile * TILE + size // 16 * 16) + size % 16, size % 16 != 0)
        places = _advance(places, tl.sum(tally, 0))


@triton.jit(do_not_specialize=["width"], do_not_specialize_on_alignment=["sizes"])
def plan_keys(slab: Slab, indices: tl.tensor, counts: tl.tensor, sizes: tl.tensor, width: tl.tensor) -> None:
    """The keys of a slab of query blocks. Without `counts`, every row of `indices` is full."""
    block, tiles_per_block = (slab.first + tl.program_id(0)).to(tl.int64), slab.extent.tiles_per_block
    source = (indices + block * width, sizes, tiles_per_block)
    count = width if counts is None else tl.load(counts + block)
    _write_plan(slab.plans, source, count * tiles_per_block, _selected_keys)


@triton.jit(do_not_specialize=["query_blocks", "key_blocks"])
def plan_queries(
    slab: Slab, marks: tl.tensor, used_rows: tl.tensor, query_blocks: tl.tensor, key_blocks: tl.tensor
) -> None:
    """The queries of a slab of key blocks, from the transposed mask."""
    block, tiles_per_block = (slab.first + tl.program_id(0)).to(tl.int64), slab.extent.tiles_per_block
    tiles = query_blocks * tiles_per_block
    source = (marks + block * query_blocks, used_rows + block // key_blocks * tiles, tiles_per_block)
    _write_plan(slab.plans, source, tiles, _selecting_queries)
