"""How a program's queries lie in its products, and its buffers in shared memory.

A product has 64 keys as its rows, and the heads of a *set* of 1, 2 or 4 queries as its columns. Of each 8 columns, a
thread holds 2, by its place in its quad. The heads are so arranged that all of a thread's columns are of one query:
column `8 * j + 2 * place + e` is head `place % lanes * columns / 4 + 2 * j + e` of query `place // lanes`.
The sum over heads then needs no shuffle for a set of four, and one for a set of two.
"""

from typing import NamedTuple

from triton.experimental.gluon.language import constexpr

KEYS = constexpr(64)
CHANNELS = constexpr(128)
TILE_BYTES = constexpr(KEYS.value * CHANNELS.value)
SCALES_BYTES = constexpr(KEYS.value * 4)


class Team(NamedTuple):
    warpgroups: int
    sets: int  # of a warpgroup
    lanes: int  # of a quad, for one query
    columns: int
    queries: int  # of the program
    stages: int
    box: int  # keys in one copy by TMA
    startup: int  # the cost of starting on a group of queries, in tiles
    registers: int  # of a thread that scores
    streams: bool  # whether each key is read only once
    # Offsets in shared memory. The stages' keys come first.
    heads_at: int
    scales_at: int
    barriers_at: int
    kibibytes: int
    mode: str = ""
    ordered: bool = False
