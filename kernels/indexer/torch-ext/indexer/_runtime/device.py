"""All that a plan may know of its device, and of Triton."""

import functools
import re
from typing import NamedTuple

import torch
import triton

from .checks import UnsupportedError

# `triton.jit` reads the same setting when it decorates a function, so later changes have no effect.
INTERPRETED: bool = triton.knobs.runtime.interpret

# Gluon and the launcher change with every release. These are the oldest and newest that the tests use.
OLDEST_TRITON = (3, 6)
NEWEST_TRITON = (3, 9)

# KiB of shared memory for one program, by capability, where that is less than Hopper's.
_SHARED_KIB = {70: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 120: 99, 121: 99}


def is_tested(version: str) -> bool:
    return OLDEST_TRITON <= tuple(map(int, version.split(".")[:2])) <= NEWEST_TRITON


class Device(NamedTuple):
    backend: str  # "cuda", "hip" or "interpreter"
    arch: str  # such as "sm_90" or "gfx942"
    multiprocessors: int
    shared_memory: int  # bytes that one program may use

    @property
    def capability(self) -> int:
        """Such as 90, or 0 on other GPUs and in the interpreter."""
        return int(self.arch.removeprefix("sm_")) if self.backend == "cuda" else 0

    @property
    def overlaps(self) -> bool:
        """Whether a launch can start while the one before it still runs."""
        return self.capability >= 90


@functools.cache
def describe_device(device: torch.device) -> Device:
    """Call it through this module: tests replace it. `TRITON_OVERRIDE_ARCH` is read once for each device."""
    if INTERPRETED:
        # Large tiles interpret fastest; few multiprocessors let small inputs reach every schedule.
        return Device("interpreter", "sm_90", 8, 232448)
    if device.type != "cuda":
        raise UnsupportedError(f"tensors must be on a GPU unless TRITON_INTERPRET=1 is set, got {device}")
    driver = triton.runtime.driver.active
    with torch.cuda.device(device):
        target = driver.get_current_target()
    limits = driver.utils.get_device_properties(device.index)
    arch = f"sm_{target.arch}" if target.backend == "cuda" else target.arch
    found = Device(target.backend, arch, limits["multiprocessor_count"], limits["max_shared_mem"])
    # AMD's driver already reports the override.
    override = triton.knobs.runtime.override_arch
    return acting_as(found, override) if override and found.backend == "cuda" else found


def acting_as(device: Device, override: str) -> Device:
    """Triton then lowers kernels as for that card, and still assembles them for this one."""
    if not re.fullmatch(r"sm\d+", override):
        raise ValueError(f"TRITON_OVERRIDE_ARCH must be like 'sm86', got {override!r}")
    capability = int(override.removeprefix("sm"))
    shared_memory = min(device.shared_memory, 1024 * _SHARED_KIB.get(capability, device.shared_memory))
    return device._replace(arch=f"sm_{capability}", shared_memory=shared_memory)
