"""Launches of the portable kernels."""

from ..._runtime import Device, Options, Plan, next_power_of_2
from ...rows import Rows
from ..steps import Backward, Forward
from .kernels import attend_tile, key_gradients, query_gradient


def build(plan: Plan, call: Forward | Backward) -> None:
    dim = call.q.shape[3]
    channels = max(next_power_of_2(dim), 16)
    q, k, v = map(Rows.of, (call.q, call.k, call.v))
    common = {"q": q, "k": k, "v": v, "DIM": dim, "CHANNELS": channels}
    if isinstance(call, Forward):
        call.keys.launch(plan, attend_tile, _options(plan.device, channels), **common, outputs=call.outputs)
        return
    common |= {"grad": Rows.of(call.grad), "statistics": call.prepared.statistics}
    if call.queries is not None:
        own = {"query_slots": call.q.shape[2], "sizes": call.sizes, "dk": call.dk, "dv": call.dv}
        call.queries.launch(plan, key_gradients, _options(plan.device, 2 * channels), **common, **own)
    if call.keys is not None:
        own = {"used_rows": call.prepared.used_rows, "dq": call.dq}
        call.keys.launch(plan, query_gradient, _options(plan.device, channels), **common, **own)


def _options(device: Device, accumulated_channels: int) -> Options:
    is_nvidia = device.backend == "cuda"
    return Options(
        warps=8 if is_nvidia and accumulated_channels > 128 else 4,
        # A plan's entries are loaded before the rows that they name, so it takes three stages to prefetch those.
        stages=3 if is_nvidia and device.shared_memory > 128 << 10 else 1,
    )
