"""Which tile of which sequence a program takes, and which part of its loop.

A tile holds `span` positions of each of `pack` heads. Sequence s owns the tiles from number `start // span + s` on,
which a search of the offsets finds without a table. Gluon calls these functions too.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, Strided, varying
from .calls import Call
from .pieces import Rows, are_real, contiguous
from .sequences import Sequence, Sequences, most_tiles, sequence_at, sequences_of, start_of


class Tiling(NamedTuple):
    """Every kernel's first argument."""

    sequences: Sequences
    together: Any
    pack: Any
    span: Any


class Place(NamedTuple):
    sequence: Sequence
    head: Any  # the first of the pack
    first: Any  # position. The tile is idle if even its last is negative


def spread(call: Call, own: Operand, rows: int, pack: int, parts: int) -> tuple[tuple[int, int, int], Tiling]:
    """The programs for the tiles and heads of q or of k, and what tells each its place."""
    packs, span = own.shape[1] // pack, rows // pack
    # A few heads run together, longest tiles first: more would not fit in L2, and one would leave a long tail.
    together = math.gcd(packs, 4)
    programs = most_tiles(call, own.shape[0], span) * together, packs // together, parts
    return programs, varying(Tiling(sequences_of(call), together, pack, span))


@triton.jit
def locate(tiling: Tiling, OF_KEYS: tl.constexpr) -> Place:
    sequences, span, tile = tiling.sequences, tiling.span, tl.program_id(0) // tiling.together
    if not OF_KEYS:
        # Under a causal mask the last queries have the most work, as the first keys do.
        tile = tl.num_programs(0) // tiling.together - 1 - tile
    number, last = tile * 0, sequences.batch + 1
    while number < last:
        middle = (number + last + 1) // 2
        reached = start_of(sequences, middle, OF_KEYS) < (tile - middle + 1).to(tl.int64) * span
        number, last = tl.where(reached, middle, number), tl.where(reached, last, middle - 1)
    sequence = sequence_at(sequences, number, span, OF_KEYS)
    later_tiles = start_of(sequences, number + 1, OF_KEYS) // span + number - tile
    first = (sequence.k_length if OF_KEYS else sequence.q_length) - (later_tiles + 1) * span
    head = (tl.program_id(1) * tiling.together + tl.program_id(0) % tiling.together) * tiling.pack
    return Place(sequence, head, first)


@triton.jit
def query_rows(tiling: Tiling, place: Place, rows: tl.tensor) -> Rows:
    offsets = tl.where(rows < tiling.span * tiling.pack, rows // tiling.pack, -1 - place.first)
    return Rows(place.head + rows % tiling.pack, place.sequence.q_start, place.first, offsets)


@triton.jit
def count_heads(tiling: Tiling) -> tl.tensor:
    """Of the tensor whose tiles the programs cover."""
    return tl.num_programs(1) * tiling.together * tiling.pack


@triton.jit
def share_of(steps: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """This program's first step, and the one after its last."""
    each = tl.cdiv(steps, tl.num_programs(2))
    return tl.program_id(2) * each, tl.minimum((tl.program_id(2) + 1) * each, steps)


@triton.jit
def own_part(results: tl.tensor, tiling: Tiling, tokens: tl.tensor, DIM: tl.constexpr) -> Strided:
    """Of [parts, tokens, heads, DIM]."""
    heads = count_heads(tiling)
    return contiguous(results + tl.program_id(2).to(tl.int64) * tokens * heads * DIM, heads, DIM)


@triton.jit
def turn_at(step: tl.tensor, lap: tl.tensor) -> tl.tuple:
    """A tile of keys meets each query head of its group in a *lap*. A *turn* is a head's number and a step."""
    member = step // tl.maximum(lap, 1)
    return member, step - member * lap


@triton.jit
def next_turn(turn: tl.tuple, lap: tl.tensor) -> tl.tuple:
    ends_lap = turn[1] + 1 == lap
    return turn[0] + ends_lap.to(tl.int32), tl.where(ends_lap, 0, turn[1] + 1)


@triton.jit
def queries_at(tiling: Tiling, place: Place, turn: tl.tuple, offsets: tl.tensor) -> Rows:
    """A lap goes from the last query backwards."""
    first = place.sequence.q_length - (turn[1] + 1) * offsets.shape[0]
    return Rows(place.head * tiling.sequences.group + turn[0], place.sequence.q_start, first, offsets)


@triton.jit
def hides_keys(place: Place, first_key: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    return (first_key < 0) | (first_key + (STEP - 1) > place.first + place.sequence.reach)


@triton.jit
def hide(scores: tl.tensor, place: Place, queries: Rows, keys: Rows, OF_KEYS: tl.constexpr) -> tl.tensor:
    """-inf where a query does not see a key. Rows are queries, unless OF_KEYS."""
    lead = queries.first + place.sequence.reach - keys.first
    if OF_KEYS:
        is_seen = queries.offsets[None, :] >= keys.offsets[:, None] - lead
    else:
        is_seen = are_real(keys)[None, :] & (keys.offsets[None, :] <= queries.offsets[:, None] + lead)
    return tl.where(is_seen, scores, float("-inf"))
