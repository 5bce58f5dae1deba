"""The device, the choice of path and argument checks.

A Hub kernel cannot import a sibling, so every kernel holds an identical copy of this file.
"""

import functools
import numbers
import os
import warnings
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

# `triton.jit` reads the same setting when it decorates a function, so later changes have no effect.
INTERPRETED: bool = triton.knobs.runtime.interpret

# Gluon changes with every release. These are the oldest and newest that the tests compile it with.
OLDEST_GLUON = (3, 6)
NEWEST_GLUON = (3, 9)


class Device(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: str  # such as "sm_90" or "gfx942"
    multiprocessors: int
    shared_memory: int  # bytes that one program may use


@functools.cache
def describe_device(device: torch.device) -> Device:
    """All that a launch may know of its device. Call it as `_runtime.describe_device`: tests replace it."""
    if INTERPRETED:
        # Large tiles interpret fastest; few multiprocessors let small inputs reach every schedule.
        return Device("interpreter", "sm_90", 8, 232448)
    if device.type != "cuda":
        raise ValueError(f"tensors must be on a GPU unless TRITON_INTERPRET=1 is set, got {device}")
    driver = triton.runtime.driver.active
    with torch.cuda.device(device):
        target = driver.get_current_target()
    limits = driver.utils.get_device_properties(device.index)
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    return Device(target.backend, arch, limits["multiprocessor_count"], limits["max_shared_mem"])


def hopper_allowed(device: Device) -> bool:
    """Whether this call may import and take the Gluon path."""
    choice = os.environ.get("DROPIN_BACKEND") or "auto"
    if choice not in ("auto", "portable"):
        raise ValueError(f"DROPIN_BACKEND must be 'auto' or 'portable', got {choice!r}")
    is_hopper = device.backend == "cuda" and device.arch == "sm_90"
    return choice == "auto" and is_hopper and _gluon_supported(triton.__version__)


@functools.cache
def _gluon_supported(version: str) -> bool:
    """Cached, so that the warning comes once."""
    supported = OLDEST_GLUON <= tuple(map(int, version.split(".")[:2])) <= NEWEST_GLUON
    if not supported:
        tested = "{}.{} to {}.{}".format(*OLDEST_GLUON, *NEWEST_GLUON)
        message = f"The Hopper path needs Triton {tested}, found {version}; taking the slower portable path."
        warnings.warn(message, RuntimeWarning, stacklevel=1)
    return supported


def cdiv(dividend: int, divisor: int) -> int:
    """Triton's own also serves device code, which costs microseconds a call."""
    return -(-dividend // divisor)


def check_strided(
    name: str,
    tensor: object,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Require a tensor, with any strides. A string in `shape` names a free size."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for size, wanted in zip(sizes, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def check_tensor(
    name: str,
    tensor: Tensor,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
) -> None:
    """Also require a contiguous last dimension."""
    check_strided(name, tensor, shape, dtypes, device)
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel() > 0:
        raise ValueError(f"{name} must be contiguous in its last dimension, got strides {tensor.stride()}")


def check_number(name: str, value: object) -> None:
    # The abstract class alone would do, but is ten times slower to test.
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
