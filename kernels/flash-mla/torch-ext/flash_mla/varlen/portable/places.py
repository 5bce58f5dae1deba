"""Which tile of which sequence a program takes.

Sequence s owns the tiles from number `start // BLOCK + s` on, which a search of the offsets finds without a table.
"""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Operand, varying
from ..calls import Call
from ..sequences import Sequence, Sequences, most_tiles, sequence_at, sequences_of, start_of


class Tiling(NamedTuple):
    """Every kernel's first argument."""

    sequences: Sequences
    together: Any


def spread(call: Call, own: Operand, block: int) -> tuple[tuple[int, int], Tiling]:
    """The programs for the tiles and heads of q or of k, and what tells each its place."""
    # A few heads run together, longest tiles first: more would not fit in L2, and one would leave a long tail.
    together = math.gcd(own.shape[1], 4)
    programs = most_tiles(call, own.shape[0], block) * together, own.shape[1] // together
    return programs, Tiling(sequences_of(call), varying(together))


@triton.jit
def locate(tiling: Tiling, BLOCK: tl.constexpr, OF_KEYS: tl.constexpr) -> tuple[Sequence, Any, Any]:
    """The sequence, the head, and the tile's first position. The tile is idle if even its last is negative."""
    sequences, tile = tiling.sequences, tl.program_id(0) // tiling.together
    if not OF_KEYS:
        # Under a causal mask the last queries have the most work, as the first keys do.
        tile = tl.num_programs(0) // tiling.together - 1 - tile
    number, last = tile * 0, sequences.batch + 1
    while number < last:
        middle = (number + last + 1) // 2
        reached = start_of(sequences, middle, OF_KEYS) // BLOCK + middle <= tile
        number, last = tl.where(reached, middle, number), tl.where(reached, last, middle - 1)
    sequence = sequence_at(sequences, number, BLOCK, OF_KEYS)
    later_tiles = start_of(sequences, number + 1, OF_KEYS) // BLOCK + number - tile
    first = (sequence.k_length if OF_KEYS else sequence.q_length) - (later_tiles + 1) * BLOCK
    return sequence, tl.program_id(1) * tiling.together + tl.program_id(0) % tiling.together, first


@triton.jit
def count_heads(tiling: Tiling) -> tl.tensor:
    """Of the tensor whose tiles the programs cover."""
    return tl.num_programs(1) * tiling.together
