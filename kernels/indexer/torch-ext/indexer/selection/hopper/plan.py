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
    """The warps and the form. Two large programs fill a multiprocessor, or four small ones."""
    (rows, k), room = call.out.shape, device.multiprocessors
    # A list should hold the sample's margin too, which is nearly another k.
    if rows > 2 * room and k <= 2048:
        return 8, Form(5120, 1024, 1, is_hopper=True)
    return 16, Form(12288, 2048, _count_parts(call, room), is_hopper=True)


def _count_parts(call: Selection, room: int) -> int:
    """Each part reads the whole sample, so large clusters pay only while they leave half of the GPU idle."""
    rows, columns = call.scores.shape
    if columns <= _MOST_UNSHARED_COLUMNS or 2 * rows > room:
        return 1
    return next((parts for parts in (8, 4) if 2 * parts * rows <= room), 2)
