"""Choosing a kernel's path, and proving which one ran."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch

OVERRIDE = "TRITON_OVERRIDE_ARCH"


def available_paths(device: str) -> list[str]:
    if device != "cuda" or torch.version.hip:
        return ["portable"]
    major, minor = torch.cuda.get_device_capability()
    return paths_of(int(os.environ.get(OVERRIDE, "").removeprefix("sm") or 10 * major + minor))


def paths_of(capability: int) -> list[str]:
    return ["portable"] if capability < 80 else ["portable", "hopper" if capability == 90 else "ampere"]


def name_card() -> str:
    """For a report, which must not pass off another card's code as that card's speed."""
    name, override = torch.cuda.get_device_name(), os.environ.get(OVERRIDE)
    return f"{name}, running the code of an {override}" if override else name


@contextmanager
def acting_as(arch: str) -> Iterator[None]:
    """Plan and compile as for another NVIDIA card, such as "sm_86"."""
    try:
        with mock.patch.dict(os.environ, {OVERRIDE: arch.replace("_", "")}):
            _forget_devices()
            yield
    finally:
        _forget_devices()


def _forget_devices() -> None:
    for runtime in loaded_runtimes():
        runtime.device.describe_device.cache_clear()
        runtime.operation.forget_plans()


def name_paths(taken: set[str]) -> str:
    return "+".join(sorted(taken)) or "portable"


@contextmanager
def taking(path: str) -> Iterator[set[str]]:
    """Ask for a path, and record which are taken."""
    backend = "portable" if path == "portable" else "auto"
    with mock.patch.dict(os.environ, DROPIN_BACKEND=backend), recording_paths() as taken:
        yield taken


@contextmanager
def recording_paths() -> Iterator[set[str]]:
    """The yielded set collects the path of every launch, but for those of operations that have only one."""
    taken: set[str] = set()
    with watching_launches(lambda launch: taken.update({launch.path} - {None})):
        yield taken


@contextmanager
def watching_launches(watch: Callable[[Any], object]) -> Iterator[None]:
    """Show `watch` each `Launch` of every loaded kernel, before its call writes anything."""
    watchers = [runtime.launch.WATCHERS for runtime in loaded_runtimes()]
    if not watchers:
        raise RuntimeError("no kernel is loaded, so there is nothing to watch")
    for each in watchers:
        each.append(watch)
    try:
        yield
    finally:
        for each in watchers:
            each.remove(watch)


def loaded_runtimes() -> list[ModuleType]:
    """Each loaded kernel's own copy of `_runtime`."""
    modules = [module for name, module in list(sys.modules.items()) if name.endswith("._runtime")]
    return [module for module in modules if "rehearsal" in vars(module)]
