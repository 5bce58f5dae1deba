"""The launches of the paths that give each tile a program of its own; see `places`."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from .._runtime import Device, Operand, Options, Plan, cdiv
from .calls import Backward, Call, Forward
from .parts import count_parts, in_parts, plan_merge
from .pieces import by_head, cut_channels
from .places import spread
from .shapes import Shape
from .statistics import plan_statistics

_MOST_PACKED = 16
_PACKED_BELOW = 512  # queries


class Tiles(NamedTuple):
    own: int  # the queries or keys that a program keeps
    step: int  # how many of the others it takes at a time
    warps: int
    stages: int


class Tuned(NamedTuple):
    kernel: Any
    tiles: Tiles
    constants: dict[str, Any]  # any further arguments


def widths_of(call: Call) -> tuple[int, int]:
    """A key's channels and a value's, with their padding."""
    return cut_channels(int(call.k.shape[2])).width, cut_channels(int(call.v.shape[2])).width


def plan_attention(plan: Plan, work: Forward, tuned: Tuned) -> None:
    pack, parts = _divide_queries(Shape.of(work.call), tuned.tiles, plan.device)
    out, lse = (in_parts(plan, x, parts) for x in (work.out, work.lse))
    _launch(plan, tuned, work.call, work.call.q, pack, parts, out=out, lse=lse)
    plan_merge(plan, out, work.out, lse, work.lse)


def plan_gradients(plan: Plan, work: Backward, of_queries: Tuned, of_keys: Sequence[Tuned]) -> None:
    """If `of_keys` has two, the first is for the keys' gradient and the second for the values'."""
    call, shape = work.call, Shape.of(work.call)
    given = {"grad": work.grad, "statistics": plan_statistics(plan, work)}
    pack, parts = _divide_queries(shape, of_queries.tiles, plan.device)
    dq = in_parts(plan, work.dq, parts)
    _launch(plan, of_queries, call, call.q, pack, parts, **given, dq=dq)

    tiles = of_keys[0].tiles
    count = shape.batch * cdiv(shape.keys, tiles.own) * shape.kv_heads
    parts = count_parts(shape, True, count, _count_programs(tiles, plan.device))
    dk, dv = (in_parts(plan, x, parts) for x in (work.dk, work.dv))
    for tuned, wanted in zip(of_keys, [(dk, dv)] if len(of_keys) == 1 else [(dk, None), (None, dv)], strict=True):
        _launch(plan, tuned, call, call.k, 1, parts, **given, dk=wanted[0], dv=wanted[1])
    for partials, result in ((dq, work.dq), (dk, work.dk), (dv, work.dv)):
        plan_merge(plan, partials, result)


def _count_programs(tiles: Tiles, device: Device) -> int:
    """How many run at once, with as many registers as a thread can have."""
    return device.multiprocessors * max((4 if device.backend == "hip" else 8) // tiles.warps, 1)


def _divide_queries(shape: Shape, tiles: Tiles, device: Device) -> tuple[int, int]:
    """How many of a KV head's query heads share a tile, and into how many parts its loop is cut."""
    pack, group = 1, int(shape.group)
    if group > 1 and shape.queries < _PACKED_BELOW:
        pack = max(size for size in range(1, _MOST_PACKED + 1) if group % size == 0)
    count = shape.batch * cdiv(shape.queries, tiles.own // pack) * shape.kv_heads * (group // pack)
    return pack, count_parts(shape, False, count, _count_programs(tiles, device))


def _launch(plan: Plan, tuned: Tuned, call: Call, own: Operand, pack: int, parts: int, **tensors: Any) -> None:
    kernel, tiles, constants = tuned
    programs, tiling = spread(call, own, tiles.own, pack, parts)
    plan.launch(
        kernel,
        programs,
        # Given no limit, ptxas may answer a few spills by using far fewer registers.
        Options(tiles.warps, tiles.stages, registers=255),
        tiling=tiling,
        q=by_head(call.q),
        k=by_head(call.k),
        v=by_head(call.v),
        scale=call.scale,
        **tensors,
        KEYS=cut_channels(int(call.k.shape[2])),
        VALUES=cut_channels(int(call.v.shape[2])),
        OWN=tiles.own,
        STEP=tiles.step,
        **constants,
    )
