"""How a program's queries lie in its products.

A product has keys as its rows, and the heads of a *set* of 1, 2 or 4 queries as its columns. Of each 8 columns, a
thread holds 2, by its place in its quad. The heads are so arranged that all of a thread's columns are of one query:
column `8 * j + 2 * place + e` is head `place % lanes * columns / 4 + 2 * j + e` of query `place // lanes`.
The sum over heads then needs no shuffle for a set of four, and one for a set of two.
"""

from typing import NamedTuple

from triton.experimental.gluon.language import constexpr

from ..._runtime import cdiv, is_aligned
from ..scoring import Scoring

KEYS = constexpr(64)  # of a tile
CHANNELS = constexpr(128)


class Team(NamedTuple):
    units: int  # which each make their own products
    unit_threads: int
    sets: int  # of a unit
    lanes: int  # of a quad, for one query
    columns: int
    queries: int  # of the program: a *group*
    is_alone: bool  # whether the call has only one group


def unsuited(call: Scoring, most_columns: int) -> str | None:
    """Why neither path could take the call."""
    requests, tokens, heads, channels = call.q.shape
    if not call.is_fp8 or channels != CHANNELS.value or heads > most_columns:
        found = f"{call.q.dtype} with {heads} heads of {channels}"
        return f"it needs FP8 with at most {most_columns} heads of {CHANNELS.value} channels, and q is {found}"
    if call.table is None and requests > 1:
        return "it needs a block_table"
    if not is_aligned(call.q):
        return "q's address or one of its strides is not a multiple of 16 bytes"
    if not is_aligned(call.keys):
        return "the keys' address or one of their strides is not a multiple of 16 bytes"
    if heads > 1 and call.weights.stride(2) != 1:
        return "weights is not contiguous in its last dimension"
    if requests * tokens * (call.key_count // KEYS.value + 4) >= 2**31:
        return "the queries and their possible keys make about 2**37 pairs or more"
    return None


def arrange(call: Scoring, most_columns: int, unit_threads: int, sets_of_a_unit: int) -> Team:
    """Up to four sets. Flat keys always get the most, so that a row's sums do not depend on how many rows there are."""
    (requests, tokens, heads, _), is_flat = call.q.shape, call.table is None
    in_a_set = next(count for count in (4, 2, 1) if count * heads <= most_columns)
    while not is_flat and in_a_set // 2 >= tokens:
        in_a_set //= 2
    sets = 4 if is_flat or tokens > 2 * in_a_set else 2 if tokens > in_a_set else 1
    own = min(sets, sets_of_a_unit)
    is_alone = not is_flat and requests == 1 and tokens <= sets * in_a_set
    columns = cdiv(in_a_set * int(heads), 16) * 16
    return Team(sets // own, unit_threads, own, 4 // in_a_set, columns, sets * in_a_set, is_alone)
