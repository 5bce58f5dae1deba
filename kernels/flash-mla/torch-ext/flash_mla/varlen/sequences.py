"""Which tile of which sequence a program of variable-length attention takes.

Tiles are aligned to their sequence's end, as the causal diagonal is, so only a sequence's first tile is partial and
its first *position* may be negative. Sequence s owns the tiles from number `start // BLOCK + s` on, which a search of
the offsets finds without a table. The tokens before the first sequence and after the last count as two more
sequences, which attend to nothing.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, unaligned, varying
from .calls import Call

LOG2E = tl.constexpr(1.4426950408889634)
STATISTICS_BLOCK = tl.constexpr(64)


class Tiling(NamedTuple):
    """Every kernel's first argument."""

    q_offsets: Any
    k_offsets: Any
    batch: Any
    total_q: Any
    total_k: Any
    causal: Any
    together: Any
    group: Any


def count_tiles(call: Call, own: Operand, block: int) -> int:
    return own.shape[0] // block + call.q_offsets.shape[0] + 1


def spread(call: Call, own: Operand, block: int) -> tuple[tuple[int, int], Tiling]:
    """The programs for the tiles and heads of q or of k, and what tells each its place."""
    # A few heads run together, longest tiles first: more would not fit in L2, and one would leave a long tail.
    together = math.gcd(own.shape[1], 4)
    tiling = Tiling(
        q_offsets=unaligned(call.q_offsets),
        k_offsets=unaligned(call.k_offsets),
        batch=call.q_offsets.shape[0] - 1,
        total_q=call.q.shape[0],
        total_k=call.k.shape[0],
        causal=int(call.causal),
        together=together,
        group=call.q.shape[1] // call.k.shape[1],
    )
    # Specialising on these would recompile as batches and lengths change.
    return (count_tiles(call, own, block) * together, own.shape[1] // together), varying(tiling)


class Place(NamedTuple):
    head: Any  # of the tensor whose tile this is
    first: Any  # the tile's first position; the tile is idle if even its last is negative
    q_start: Any
    q_length: Any
    k_start: Any
    k_length: Any
    reach: Any  # the query at position p sees the keys up to p + reach
    statistics: Any  # where position 0 lies in a head's statistics, whose tiles are laid end to end


@triton.jit
def _boundary(offsets: tl.tensor, batch: tl.tensor, total: tl.tensor, sequence: tl.tensor) -> tl.tensor:
    listed = tl.load(offsets + tl.minimum(tl.maximum(sequence - 1, 0), batch))
    return tl.where(sequence == 0, 0, tl.where(sequence > batch + 1, total, tl.minimum(tl.maximum(listed, 0), total)))


@triton.jit
def locate(tiling: Tiling, BLOCK: tl.constexpr, OF_KEYS: tl.constexpr) -> Place:
    number = tl.program_id(0) // tiling.together
    if OF_KEYS:
        offsets, total = tiling.k_offsets, tiling.total_k
    else:
        # Under a causal mask the last queries have the most work, as the first keys do.
        number = tl.num_programs(0) // tiling.together - 1 - number
        offsets, total = tiling.q_offsets, tiling.total_q
    sequence, last = number * 0, tiling.batch + 1
    while sequence < last:
        middle = (sequence + last + 1) // 2
        reached = _boundary(offsets, tiling.batch, total, middle) // BLOCK + middle <= number
        sequence, last = tl.where(reached, middle, sequence), tl.where(reached, last, middle - 1)

    q_start = _boundary(tiling.q_offsets, tiling.batch, tiling.total_q, sequence)
    q_end = _boundary(tiling.q_offsets, tiling.batch, tiling.total_q, sequence + 1)
    k_start = _boundary(tiling.k_offsets, tiling.batch, tiling.total_k, sequence)
    k_end = _boundary(tiling.k_offsets, tiling.batch, tiling.total_k, sequence + 1)
    q_length, k_length = tl.maximum(q_end - q_start, 0), tl.maximum(k_end - k_start, 0)
    is_listed = (sequence > 0) & (sequence <= tiling.batch)
    if OF_KEYS:
        first = (number - (k_end // BLOCK + sequence + 1)) * BLOCK + k_length
        q_length = tl.where(is_listed, q_length, 0)
    else:
        first = (number - (q_end // BLOCK + sequence + 1)) * BLOCK + q_length
        k_length = tl.where(is_listed, k_length, 0)
    head = tl.program_id(1) * tiling.together + tl.program_id(0) % tiling.together
    reach = tl.where(tiling.causal != 0, k_length - q_length, k_length + BLOCK)
    statistics = (q_end // STATISTICS_BLOCK + sequence + 1) * STATISTICS_BLOCK - q_length
    return Place(head, first, q_start, q_length, k_start, k_length, reach, statistics)


@triton.jit
def count_heads(tiling: Tiling) -> tl.tensor:
    """Of the tensor whose tiles the programs cover."""
    return tl.num_programs(1) * tiling.together


@triton.jit
def count_statistics(tiling: Tiling) -> tl.tensor:
    """For each head: this many log-sum-exps, then as many deltas."""
    return (tiling.total_q // STATISTICS_BLOCK + tiling.batch + 2) * STATISTICS_BLOCK


@triton.jit
def keys_seen(place: Place, BLOCK: tl.constexpr) -> tl.tensor:
    """How many leading keys a tile of queries sees."""
    return tl.maximum(tl.minimum(place.first + BLOCK + place.reach, place.k_length), 0)


@triton.jit
def queries_seeing(place: Place) -> tl.tensor:
    """How many trailing queries see a tile of keys."""
    return place.q_length - tl.maximum(place.first - place.reach, 0)
