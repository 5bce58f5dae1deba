"""The calls that the kernel takes, its shape for each, and its launch."""

import math
from typing import Any, NamedTuple

import torch
from triton.experimental.gluon import language as gl

from ..._runtime import Descriptor, Device, Options, Plan, Strided, cdiv, is_aligned, unaligned, varying
from ..scoring import Form, Ranges, Scoring, integers
from .kernel import score_share
from .loader import Pages
from .queries import Rows
from .schedule import Work
from .team import CHANNELS, KEYS, SCALES_BYTES, TILE_BYTES, Team

_MOST_COLUMNS = 128
_SWIZZLED_ROWS = 8
_SHARED_BYTES = 228 * 1024  # of a multiprocessor
_RESERVED_BYTES = 3 * 1024  # of a program: the driver's, Triton's own, and our rounding
_REGISTERS = 65536


class Shape(NamedTuple):
    warpgroups: int
    sets: int
    programs: int  # on a multiprocessor
    most_stages: int = 8
    mode: str = ""
    ordered: bool = False
    streams: Any = None


def declines(call: Scoring, device: Device) -> str | None:
    (requests, tokens, heads, channels), (pages, page_size, _) = call.q.shape, call.keys.shape
    if not call.is_fp8 or channels != CHANNELS.value or heads > _MOST_COLUMNS:
        return f"it needs FP8, 128 channels and at most 128 heads, and q is {call.q.dtype} {list(call.q.shape[2:])}"
    if call.table is None and requests > 1:
        return "it needs a block_table"
    if call.table is not None and (pages == 0 or page_size % _SWIZZLED_ROWS):
        return f"kv_cache has {pages} pages of {page_size} keys, not some with a multiple of {_SWIZZLED_ROWS}"
    if not is_aligned(call.q):
        return "q's address or one of its strides is not a multiple of 16 bytes"
    if not is_aligned(call.keys) or call.keys.stride(1) == 0 or (pages > 1 and call.keys.stride(0) == 0):
        return "the keys' address or one of their strides is not a positive multiple of 16 bytes"
    if heads > 1 and call.weights.stride(2) != 1:
        return "weights is not contiguous in its last dimension"
    if requests * tokens * (call.key_count // KEYS.value + 8) >= 2**31:
        return "the queries and their possible keys make 2**37 pairs or more"
    return None


def _shape(sets: int, columns: int) -> Shape:
    if sets > 2:
        return Shape(2, 2, 1)
    return Shape(1, sets, 3 if sets * columns <= 64 else 2)


def _team(call: Scoring) -> tuple[Team, int]:
    """And how many programs share a multiprocessor."""
    heads, is_flat = int(call.q.shape[2]), call.table is None
    in_a_set = next(count for count in (4, 2, 1) if count * heads <= _MOST_COLUMNS)
    while not is_flat and in_a_set // 2 >= call.q.shape[1]:
        in_a_set //= 2
    columns = cdiv(in_a_set * heads, 16) * 16
    sets = 4 if is_flat or call.q.shape[1] > 2 * in_a_set else 2 if call.q.shape[1] > in_a_set else 1
    shape = _shape(sets, columns)
    heads_bytes = 2 * shape.warpgroups * shape.sets * columns * CHANNELS.value
    room = _SHARED_BYTES // shape.programs - _RESERVED_BYTES - heads_bytes
    stages = min(room // (TILE_BYTES.value + SCALES_BYTES.value + 16), shape.most_stages)
    heads_at = stages * TILE_BYTES.value
    barriers_at = heads_at + heads_bytes + stages * SCALES_BYTES.value
    team = Team(
        warpgroups=shape.warpgroups,
        sets=shape.sets,
        lanes=4 // in_a_set,
        columns=columns,
        queries=shape.warpgroups * shape.sets * in_a_set,
        stages=stages,
        box=KEYS.value if is_flat else math.gcd(int(call.keys.shape[1]), KEYS.value),
        startup=1,
        registers=32 if shape.warpgroups == 4 else 40,
        streams=not is_flat if shape.streams is None else shape.streams,
        heads_at=heads_at,
        scales_at=heads_at + heads_bytes,
        barriers_at=barriers_at,
        kibibytes=cdiv(barriers_at + 16 * stages, 1024),
        mode=shape.mode,
        ordered=shape.ordered,
    )
    return team, shape.programs


def build(plan: Plan, call: Scoring) -> None:
    assert call.scales is not None
    team, sharing = _team(call)
    (requests, tokens, *_), keys = call.q.shape, call.keys.view(torch.uint8)
    if keys.shape[0] == 1:  # TMA reads every stride, even of a dimension of one
        keys = keys.as_strided(keys.shape, (keys.shape[1] * keys.stride(1), *keys.strides[1:]))
    groups_of_a_request = cdiv(tokens, team.queries)
    threads = 128 * (team.warpgroups + 1)  # the loader's warp counts as four
    plan.launch(
        score_share,
        (sharing * plan.device.multiprocessors,),
        Options(warps=4 * team.warpgroups, registers=_REGISTERS // (sharing * threads) // 8 * 8),
        keys=Descriptor(keys, [1, team.box, CHANNELS.value], gl.NVMMASharedLayout(128, 8, rank=3)),
        pages=Pages(
            Strided(unaligned(call.scales), (varying(call.scales.stride(0)), call.scales.stride(1))),
            integers(call.ends if call.table is None else call.table),
            varying(keys.shape[0]),
        ),
        rows=Rows(
            varying(Strided.of_rows(call.q.view(torch.uint8))),
            Strided(call.weights, (*varying(call.weights.strides[:2]), 1)),
            varying(Strided.of_rows(call.out)),
        ),
        work=Work(Ranges.of(call), *varying((requests * groups_of_a_request, groups_of_a_request))),
        FORM=Form.of(call),
        TEAM=team,
    )
