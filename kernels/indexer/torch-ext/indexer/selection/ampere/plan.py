"""One program for each row, since these cards have no clusters."""

from ..._runtime import Plan
from ..calls import Selection
from ..nvidia.launches import add_launch, declines
from ..nvidia.memory import Form

__all__ = ["build", "declines"]


def build(plan: Plan, call: Selection) -> None:
    if call.out.shape[0] <= plan.device.multiprocessors:
        add_launch(plan, call, 32, Form(11264, 4096, 1, is_hopper=False))
    else:
        add_launch(plan, call, 16, Form(5120, 2048, 1, is_hopper=False))
