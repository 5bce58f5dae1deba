"""Launches of the portable kernels."""

from ..._runtime import Device, Options, Plan, next_power_of_2
from ...rows import Rows
from ..plans import TILE
from ..steps import Backward, Forward
from .kernels import Form, attend_tile, key_gradients, query_gradient


def build(plan: Plan, call: Forward | Backward) -> None:
    dim, common = call.q.shape[3], {"q": Rows.of(call.q), "k": Rows.of(call.k), "v": Rows.of(call.v)}
    if isinstance(call, Forward):
        form, options = _tiles(plan.device, dim, own_tiles=1)
        call.keys.launch(plan, attend_tile, options, **common, outputs=call.outputs, FORM=form)
        return
    common |= {"grad": Rows.of(call.grad), "statistics": call.prepared.statistics}
    if call.queries is not None:
        form, options = _tiles(plan.device, dim, own_tiles=2, sums=2)
        own = {"query_slots": call.q.shape[2], "sizes": call.sizes, "dk": call.dk, "dv": call.dv}
        call.queries.launch(plan, key_gradients, options, **common, **own, FORM=form)
    if call.keys is not None:
        form, options = _tiles(plan.device, dim, own_tiles=2)
        own = {"used_rows": call.prepared.used_rows, "dq": call.dq}
        call.keys.launch(plan, query_gradient, options, **common, **own, FORM=form)


def _tiles(device: Device, dim: int, own_tiles: int, sums: int = 1) -> tuple[Form, Options]:
    """For a program that keeps so many tiles of inputs, and of sums."""
    channels, tile = max(next_power_of_2(dim), 16), TILE.value
    # A plan's entries are loaded before the rows that they name, so it takes three stages to prefetch those.
    stages = 3 if device.capability >= 80 else 1
    if 90 <= device.capability < 120:  # warps multiply in groups, from shared memory
        return Form(dim, channels, tile), Options(8 if sums * channels > 128 else 4, stages)
    # Steps are as long as leaves room for two programs, which hide each other's loads. With one sum and two tiles of
    # its own, a program holds all three in registers, and has too few left for long steps.
    fits = 2 * (own_tiles + 2) * tile * channels * 2 <= device.shared_memory
    step = tile if fits and (own_tiles == sums or channels <= tile) else tile // 2
    return Form(dim, min(channels, tile), step), Options(4, stages)
