"""Which calls the streaming kernel takes on NVIDIA's other cards."""

from ..._runtime import Device, Plan
from ..call import Call, SplitK
from ..nvidia.launches import add_launches, declined_by_all, declined_by_streaming, streaming


def declines(call: Call, device: Device) -> str | None:
    if isinstance(call.algorithm, SplitK):
        return "this call is split-K (see enable_lean and lean_locks)"
    return declined_by_all(call) or declined_by_streaming(call)


def build(plan: Plan, call: Call) -> None:
    add_launches(plan, call, streaming(plan, call))
