"""One program for each row."""

from ..._runtime import Options, Plan
from ..calls import Selection
from ..rows import arguments_of
from .kernel import select_by_digits


def build(plan: Plan, call: Selection) -> None:
    rows, k = call.out.shape
    # With few rows, each has a multiprocessor to fill.
    warps = 16 if rows <= 2 * plan.device.multiprocessors else 4
    if k:
        plan.launch(select_by_digits, (rows,), Options(warps, stages=1), **arguments_of(call), BLOCK=256 * warps)
