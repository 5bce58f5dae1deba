"""The fewer the rows, the more warps and programs each has."""

from ..._runtime import Device, Plan
from ..calls import Selection
from ..nvidia.launches import add_launch, declines
from ..nvidia.memory import Form

__all__ = ["build", "declines"]

_MOST_UNSHARED_COLUMNS = 16384


def build(plan: Plan, call: Selection) -> None:
    add_launch(plan, call, *_choose(call, plan.device))


def _choose(call: Selection, device: Device) -> tuple[int, Form]:
    """The warps and the form. One, two or four programs fill a multiprocessor."""
    (rows, k), room = call.out.shape, device.multiprocessors
    if call.scores.shape[1] > _MOST_UNSHARED_COLUMNS:
        for parts in (8, 4, 2):
            if rows * parts <= room:
                return 16, Form(12288, 4096, parts, True)
    if rows <= room:
        return 32, Form(16384, 4096, 1, True, 2)
    # A list should hold the sample's margin, which is about half of k.
    if rows <= 2 * room or k > 3072:
        return 16, Form(12288, 2048, 1, True)
    return 8, Form(6144, 2048, 1, True)
