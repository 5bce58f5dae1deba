"""Launching a kernel, where possible while the one before it still runs."""

from typing import Any

import triton
import triton.language as tl

from .._runtime import Options, Plan


def launch(
    plan: Plan, kernel: Any, programs: int, warps: int, registers: int | None = None, /, **arguments: Any
) -> None:
    """The kernel also takes `OVERLAPS`, and calls `await_inputs` before it touches memory."""
    overlaps = plan.device.overlaps
    options = Options(warps=warps, registers=registers, overlaps=overlaps)
    plan.launch(kernel, (programs,), options, **arguments, OVERLAPS=overlaps)


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Wait until the previous kernel has finished, then let the next one be set up.

    In this order, the next kernel overlaps only this one. It may be another library's, which assumes as much.
    """
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
