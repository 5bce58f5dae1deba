"""`dropin overhead`: what each of `dropin check`'s calls costs the host, the first time and from then on."""

import os
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from .loading import choose_device, load, local_builds
from .paths import watching_launches
from .problem import OUTPUT_GRADIENT, Problem, make_problem
from .suites import select

_ROW = "{:<48} {:>12} {:>12} {:>18}"

# So few calls never fill the driver's queue, which would make the host wait for the GPU.
_CALLS_IN_A_BURST, _BURSTS = 20, 10


def overhead(pattern: re.Pattern[str]) -> None:
    device = choose_device()
    cases = select("checks", pattern, True)
    if device != "cuda":
        sys.exit("dropin overhead needs a GPU, with TRITON_INTERPRET unset")
    with local_builds():
        print(torch.cuda.get_device_name())
        print(_ROW.format("case", "first call", "eager call", "with gradients"))
        for name, case in cases.items():
            kernel = load(name.partition("/")[0])
            problem = make_problem(name, case, kernel, device)
            first = _seconds_with_no_cache(partial(problem.call, kernel))
            eager = _host_microseconds(_forward(kernel, problem))
            training = f"{_host_microseconds(partial(problem.call, kernel)):.0f} us" if problem.differentiated else "-"
            print(_ROW.format(name, f"{first:.1f} s", f"{eager:.0f} us", training), flush=True)


def _forward(kernel: ModuleType, problem: Problem) -> Callable[[], object]:
    """The bare function, without the copies and fresh outputs that `Problem.call` makes."""
    arguments = {name: value for name, value in problem.arguments.items() if name != OUTPUT_GRADIENT}
    return partial(getattr(kernel, problem.function), **arguments)


def _seconds_with_no_cache(call: Callable[[], object]) -> float:
    met: set[Any] = set()

    def forget_binaries(function: Any) -> None:
        if function not in met:
            met.add(function)
            function.device_caches.clear()

    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache),
        watching_launches(forget_binaries),
    ):
        return _seconds(call)


def _host_microseconds(call: Callable[[], object]) -> float:
    times = []
    for _ in range(_BURSTS):
        torch.cuda.synchronize()
        times += [_seconds(call) for _ in range(_CALLS_IN_A_BURST)]
    return statistics.median(times) * 1e6


def _seconds(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    return time.perf_counter() - start
