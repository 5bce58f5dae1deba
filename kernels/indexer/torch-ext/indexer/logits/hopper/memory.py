"""A program's one buffer of shared memory: the stages' keys, the queries' heads, the stages' scales, their barriers."""

import math
from typing import NamedTuple

from triton.experimental.gluon.language import constexpr

from ..._runtime import cdiv
from ..persistent.team import CHANNELS, KEYS, Team

TILE_BYTES = constexpr(KEYS.value * CHANNELS.value)
SCALES_BYTES = constexpr(KEYS.value * 4)
_BARRIERS_BYTES = 16
_MOST_STAGES = 8
_MOST_STREAMING_STAGES = 4  # for each of several programs; more were slower
_SHARED_BYTES = 228 * 1024  # of a multiprocessor
_RESERVED_BYTES = 3 * 1024  # of a program: the driver's, Triton's own, and our rounding


class Ring(NamedTuple):
    stages: int
    box: int  # keys in one copy by TMA
    streams: bool  # whether each key is read only once
    heads_at: int
    scales_at: int
    barriers_at: int
    kibibytes: int


def lay_out(team: Team, page_size: int, programs: int) -> Ring:
    """For so many programs on a multiprocessor. Flat keys have a page size of 0."""
    heads_bytes = 2 * team.units * team.sets * team.columns * CHANNELS.value
    room = _SHARED_BYTES // programs - _RESERVED_BYTES - heads_bytes
    box, streams = math.gcd(page_size, KEYS.value), page_size > 0
    most = _MOST_STREAMING_STAGES if streams and programs > 1 else _MOST_STAGES
    stages = min(room // (TILE_BYTES.value + SCALES_BYTES.value + _BARRIERS_BYTES), most)
    heads_at = stages * TILE_BYTES.value
    barriers_at = heads_at + heads_bytes + stages * SCALES_BYTES.value
    size = cdiv(barriers_at + _BARRIERS_BYTES * stages, 1024)
    return Ring(stages, box, streams, heads_at, heads_at + heads_bytes, barriers_at, size)
