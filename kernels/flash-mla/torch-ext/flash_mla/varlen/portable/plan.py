"""The tiles of variable-length attention: about the largest that registers hold."""

from ..._runtime import Device, Plan
from ..calls import Backward, Forward
from ..launches import Tiles, Tuned, plan_attention, plan_gradients, widths_of
from .kernels import attend_queries, differentiate_keys, differentiate_queries


def build(plan: Plan, work: Forward | Backward) -> None:
    sizes = (*widths_of(work.call), plan.device)
    if isinstance(work, Forward):
        plan_attention(plan, work, Tuned(attend_queries, _for_attention(*sizes), {}))
    else:
        of_keys = [Tuned(differentiate_keys, tiles, {}) for tiles in _for_key_gradients(*sizes)]
        plan_gradients(plan, work, Tuned(differentiate_queries, _for_query_gradient(*sizes), {}), of_keys)


def _for_attention(keys: int, values: int, device: Device) -> Tiles:
    if device.backend == "hip":
        return Tiles(128 if keys + values <= 320 else 64, 32, 4, 1)
    if keys + values <= 256:
        return Tiles(64, 64, 4, 3 if keys + values <= 128 else 2)
    return Tiles(64, 32 if keys + values <= 384 else 16, 4, 2)


def _for_query_gradient(keys: int, values: int, device: Device) -> Tiles:
    if device.backend == "hip":
        return Tiles(64, 32 if keys + values <= 320 else 16, 4, 1)
    if keys + values <= 256:
        return Tiles(64, 64 if keys + values <= 128 else 32, 4, 3)
    return Tiles(64, 16, 4, 2)


def _for_key_gradients(keys: int, values: int, device: Device) -> list[Tiles]:
    """Two passes, if registers cannot hold both gradients."""
    stages = 1 if device.backend == "hip" else 3 if keys + values <= 256 else 2
    return [Tiles(64, 16, 4, stages)] * (1 if keys + values <= 256 else 2)
