"""Launching a kernel, where possible while the one before it still runs."""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from .. import _runtime


def launch(kernel: Any, programs: int, anchor: Tensor, *arguments: object, warps: int) -> None:
    """Run on `anchor`'s device. The kernel takes `OVERLAPS` last, and calls `await_inputs` before it touches memory."""
    options = _options(_runtime.describe_device(anchor.device), warps)
    if programs:
        with torch.cuda.device_of(anchor):
            kernel[(programs,)](*arguments, "launch_pdl" in options, **options)


@functools.cache
def _options(device: _runtime.Device, warps: int) -> dict[str, object]:
    overlaps = device.backend == "cuda" and int(device.arch.removeprefix("sm_")) >= 90
    options: dict[str, object] = {"num_warps": warps, "enable_fp_fusion": True}
    # AMD's compiler refuses the option, whatever its value.
    return options | {"launch_pdl": True} if overlaps else options


@triton.jit
def await_inputs(OVERLAPS: tl.constexpr) -> None:
    """Wait until the previous kernel has finished, then let the next one be set up.

    In this order, the next kernel overlaps only this one. It may be another library's, which assumes as much.
    """
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
        tl.extra.cuda.gdc_launch_dependents()
