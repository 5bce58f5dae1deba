"""Choosing a kernel's path, and proving which one ran."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import ModuleType
from typing import Any
from unittest import mock

import torch


def available_paths(device: str) -> list[str]:
    is_hopper = device == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    return ["portable", "hopper"] if is_hopper else ["portable"]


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
