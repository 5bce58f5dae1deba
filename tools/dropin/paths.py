"""Choosing a kernel's path, and proving which one ran."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch

# The subpackage for Triton functions that every path launches, which therefore prove none.
SHARED = "shared"


def available_paths(device: str) -> list[str]:
    is_hopper = device == "cuda" and not torch.version.hip and torch.cuda.get_device_capability() == (9, 0)
    return ["portable", "hopper"] if is_hopper else ["portable"]


def path_of(triton_function: Any) -> str:
    """The subpackage of its kernel that defines a Triton function: "portable", "hopper" or "shared"."""
    return triton_function.fn.__module__.split(".")[1]


def name_paths(taken: set[str]) -> str:
    return "+".join(sorted(taken)) or SHARED


@contextmanager
def taking(path: str) -> Iterator[set[str]]:
    """Ask for a path, and record which are taken."""
    backend = "portable" if path == "portable" else "auto"
    with mock.patch.dict(os.environ, DROPIN_BACKEND=backend), recording_paths() as taken:
        yield taken


@contextmanager
def recording_paths() -> Iterator[set[str]]:
    """The yielded set collects the path of every Triton function that is launched, but for those of both paths."""
    taken: set[str] = set()
    with watching_launches(lambda function: taken.update({path_of(function)} - {SHARED})):
        yield taken


@contextmanager
def watching_launches(watch: Callable[[Any], object]) -> Iterator[None]:
    """Show `watch` each Triton function before it is launched."""
    from triton.runtime.interpreter import InterpretedFunction
    from triton.runtime.jit import JITFunction

    def recording(kind: Any) -> Any:
        run = kind.run

        def record_and_run(function: Any, *args: Any, **kwargs: Any) -> Any:
            watch(function)
            return run(function, *args, **kwargs)

        return mock.patch.object(kind, "run", record_and_run)

    with recording(JITFunction), recording(InterpretedFunction):
        yield
