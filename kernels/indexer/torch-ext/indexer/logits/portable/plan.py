"""The tiles, and the one launch."""

from typing import Any, NamedTuple

import torch

from ..._runtime import Device, Options, Plan, Strided, cdiv, next_power_of_2, varying
from ..scoring import Form, Ranges, Scoring, integers
from .kernels import score_few_queries, score_many_queries
from .operands import AS_STORED, BY_BITS, BY_PTX, Keys

_MANY_QUERIES = 32
_MOST_LINES = 128  # heads of all the queries that a program keeps
_PROGRAMS_FOR_A_MULTIPROCESSOR = 32


class Tile(NamedTuple):
    keys: int
    queries: int
    heads: int
    least_share: int  # of tiles, for a program
    widening: int
    unit: int


def _widening(call: Scoring, device: Device) -> int:
    if not call.is_fp8 or device.capability >= 89:
        return AS_STORED.value
    return BY_PTX.value if device.backend == "cuda" else BY_BITS.value


def _few(call: Scoring, device: Device) -> tuple[int, int, int, int, Options]:
    heads = min(max(next_power_of_2(int(call.q.shape[2])), 16), _MOST_LINES)
    queries = 1
    while queries < call.q.shape[1] and 2 * queries * heads <= _MOST_LINES:
        queries *= 2
    return 256 if device.backend == "interpreter" else 64, queries, heads, 2, Options(4, 3)


def _many(call: Scoring, device: Device) -> tuple[int, int, int, int, Options]:
    # AMD's warps are twice as wide, and four of them may each have twice the registers.
    return 128, 64, 1, 1, Options(4, 2) if device.backend == "hip" else Options(8, 3)


def build(plan: Plan, call: Scoring) -> None:
    device, (requests, tokens, *_) = plan.device, call.q.shape
    widening, has_many = _widening(call, device), tokens >= _MANY_QUERIES
    q, keys = (x if widening == AS_STORED.value else x.view(torch.uint8) for x in (call.q, call.keys))
    page_stride = keys.stride(0)
    unit = next(unit for unit in (16, 4, 1) if page_stride % unit == 0)
    *sizes, options = (_many if has_many else _few)(call, device)
    tile = Tile(*sizes, widening, unit)  # type: ignore[call-arg]
    scales = call.weights if call.scales is None else call.scales
    arguments: dict[str, Any] = {
        "q": Strided.of_rows(q),
        "weights": Strided(call.weights, (*varying(call.weights.strides[:2]), call.weights.stride(2))),
        "keys": Keys(
            keys,
            varying(page_stride // unit),
            keys.stride(1),
            Strided(scales, (varying(scales.stride(0)), scales.stride(1))),
            integers(call.ends[:, None] if call.table is None else call.table),
            *varying(keys.shape[:2]),
        ),
        "ranges": Ranges.of(call),
        "out": Strided.of_rows(call.out),
        "FORM": Form.of(call),
        "TILE": tile,
    }
    groups = requests * cdiv(tokens, tile.queries)
    # A row that is not aligned to the tiles may touch one more, which the loops cover.
    tiles = cdiv(call.out.shape[2], tile.keys * tile.least_share)
    parts = min(tiles, cdiv(_PROGRAMS_FOR_A_MULTIPROCESSOR * device.multiprocessors, groups))
    if has_many:
        plan.launch(score_many_queries, (groups * parts,), options, parts=varying(parts), **arguments)
    else:
        plan.launch(score_few_queries, (groups, parts), options, **arguments)
