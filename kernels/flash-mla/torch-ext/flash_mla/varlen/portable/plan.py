"""The tiles and launches of variable-length attention."""

from typing import Any, NamedTuple

from ..._runtime import Device, Operand, Options, Plan
from ..calls import Backward, Call, Forward
from ..statistics import plan_statistics
from .kernels import attend_queries, differentiate_keys, differentiate_queries
from .pieces import by_head, cut_channels
from .places import spread


class Tiles(NamedTuple):
    own: int  # the queries or keys that a program keeps
    step: int  # how many of the others it takes at a time
    warps: int
    stages: int


def choose_tiles(channels: int, backward: bool, device: Device) -> Tiles:
    """`channels` counts a key's and a value's, with their padding."""
    stages = 1 if device.backend == "hip" else 2
    if device.shared_memory < 160 * 1024 or channels > 320:
        return Tiles(32 if backward and channels > 320 else 64, 32, 4, 1 if channels > 320 else stages)
    return Tiles(64, 32, 4, stages) if backward else Tiles(128, 64, 8, stages)


def build(plan: Plan, work: Forward | Backward) -> None:
    call = work.call
    if isinstance(work, Forward):
        _launch(plan, attend_queries, call, call.q, out=work.out, lse=work.lse)
    else:
        given = {"grad": work.grad, "statistics": plan_statistics(plan, work)}
        _launch(plan, differentiate_queries, call, call.q, **given, dq=work.dq)
        _launch(plan, differentiate_keys, call, call.k, **given, dk=work.dk, dv=work.dv)


def _launch(plan: Plan, kernel: Any, call: Call, own: Operand, **tensors: Operand) -> None:
    keys, values = cut_channels(int(call.k.shape[2])), cut_channels(int(call.v.shape[2]))
    tiles = choose_tiles(keys.lead + keys.tail + values.lead + values.tail, kernel is not attend_queries, plan.device)
    programs, tiling = spread(call, own, tiles.own)
    plan.launch(
        kernel,
        programs,
        Options(tiles.warps, tiles.stages),
        tiling=tiling,
        q=by_head(call.q),
        k=by_head(call.k),
        v=by_head(call.v),
        scale=call.scale,
        **tensors,
        KEYS=keys,
        VALUES=values,
        OWN=tiles.own,
        STEP=tiles.step,
    )
