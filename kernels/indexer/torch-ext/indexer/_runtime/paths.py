"""The choice among an operation's implementations."""

import functools
import os
import warnings
from collections.abc import Callable
from importlib import import_module
from typing import Any

import triton

from .device import NEWEST_TRITON, OLDEST_TRITON, Device, is_tested
from .plan import Choice, Plan

BACKEND = "DROPIN_BACKEND"

# What each fast path needs, in words and as a test of the capability.
_NEEDS: dict[str, tuple[str, Callable[[int], bool]]] = {
    "blackwell": ("sm_100 or sm_103 or sm_120 or sm_121", lambda capability: capability in (100, 103, 120, 121)),
    "hopper": ("sm_90", lambda capability: capability == 90),
    "ampere": ("sm_80 or later, other than sm_90", lambda capability: capability >= 80 and capability != 90),
}
_IN_GLUON = ("hopper", "ampere")


class Paths:
    """The subpackages that implement an operation, fastest first and ending in "portable".

    Each has a module `plan` with `build(plan, call)`. All but the last also have `declines(call, device)` there, which
    gives a reason or None. A path is imported only on a device and a Triton that it suits.
    """

    def __init__(self, package: str | None, *names: str) -> None:
        self._package, self._names = str(package), names

    def build(self, plan: Plan, call: Any) -> None:
        """Add the launches of the first path that takes a checked call."""
        *faster, path = self._names
        device, declined = plan.device, {}
        for name in faster:
            reason = unavailable(name, device) or self._planner(name).declines(call, device)
            if reason is None:
                path = name
                break
            declined[name] = reason
        plan.choices.append(Choice(self._package.rpartition(".")[2], path, declined))
        outer, plan.path = plan.path, path if faster else None
        self._planner(path).build(plan, call)
        plan.path = outer

    def _planner(self, path: str) -> Any:
        return import_module(f"{self._package}.{path}.plan")


def unavailable(path: str, device: Device) -> str | None:
    """Why no call can take a fast path here."""
    backend = os.environ.get(BACKEND) or "auto"
    if backend not in ("auto", "portable"):
        raise ValueError(f"{BACKEND} must be 'auto' or 'portable', got {backend!r}")
    if backend == "portable":
        return f"{BACKEND} is 'portable'"
    if device.backend == "interpreter":
        return "Triton's interpreter is on"
    needs, suits = _NEEDS[path]
    if not suits(device.capability):
        return f"it needs {needs}, and the GPU is {device.arch}"
    return _gluon_fault(triton.__version__) if path in _IN_GLUON else None


@functools.cache
def _gluon_fault(version: str) -> str | None:
    """Cached, so that the warning comes once."""
    if is_tested(version):
        return None
    needs = "needs Triton {}.{} to {}.{}, found {}".format(*OLDEST_TRITON, *NEWEST_TRITON, version)
    warnings.warn(f"This GPU's fast path {needs}; taking the slower portable path.", RuntimeWarning, stacklevel=1)
    return f"it {needs}"
