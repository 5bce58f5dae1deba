"""`dropin overhead`: what a call costs the host, the first time and from then on."""

import os
import re
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from types import ModuleType
from typing import Any
from unittest import mock

import torch

from .decode_steps import DECODE_LOOPS
from .loading import choose_device, load, local_builds
from .problem import make_problem
from .suites import select
from .timing import HOST_CALLS, alias_ratio, host_microseconds

_ROW = "{:<52} {:>10} {:>10} {:>18} {:>15} {:>14}"
_LAYERS = "nvfp4/layer"


def overhead(pattern: re.Pattern[str]) -> None:
    device = choose_device()
    loops = {name: loop for name, loop in DECODE_LOOPS.items() if pattern.search(name)}
    times_layers = pattern.search(_LAYERS)
    cases = {name: case for name, case in select("checks", re.compile(""), True).items() if pattern.search(name)}
    if not (cases or loops or times_layers):
        select("checks", pattern, True)  # lists the names, and exits
    if device != "cuda":
        sys.exit("dropin overhead needs a GPU, with TRITON_INTERPRET unset")
    matrix = torch.randn(64, 64, dtype=torch.bfloat16, device=device)
    product = partial(torch.mm, matrix, matrix)
    with local_builds():
        print(f"{torch.cuda.get_device_name()}: torch.mm {host_microseconds([product] * HOST_CALLS):.1f} us")
        print(_ROW.format("case", "first call", "eager call", "over torch's", "with gradients", "through alias"))
        for name, case in cases.items():
            kernel = load(name.partition("/")[0])
            problem = make_problem(name, case, kernel, device)
            call = partial(problem.call, kernel)
            first = f"{_seconds_with_no_cache(kernel, call):.1f} s"
            training = f"{host_microseconds([call] * HOST_CALLS):.0f} us" if problem.differentiated else "-"
            direct = problem.forward(kernel)
            aliased = f"{alias_ratio(direct.func, direct.keywords):.2f} x"
            _print_row(name, [direct] * HOST_CALLS, ("mm", product), first, training, aliased)
        for name, loop in loops.items():
            step = loop(load(name.partition("/")[0]))
            _print_row(name, [step(number) for number in range(HOST_CALLS)], ("mm", product))
        for name, ours, theirs, tracks_gradients in _layers(load("nvfp4")) if times_layers else ():
            with torch.set_grad_enabled(tracks_gradients):
                _print_row(name, [ours] * HOST_CALLS, ("Linear", theirs))


def _print_row(
    name: str,
    calls: list[Any],
    rival: tuple[str, Callable[[], object]],
    first: str = "-",
    training: str = "-",
    aliased: str = "-",
) -> None:
    """The rival is timed again for each row, since a host's speed drifts."""
    ours, theirs = host_microseconds(calls), host_microseconds([rival[1]] * HOST_CALLS)
    print(
        _ROW.format(name, first, f"{ours:.1f} us", f"{ours / theirs:.2f} x {rival[0]}", training, aliased), flush=True
    )


def _layers(nvfp4: ModuleType) -> Iterator[tuple[str, Callable[[], object], Callable[[], object], bool]]:
    x = torch.randn(1, 1, 2048, dtype=torch.bfloat16, device="cuda")
    for suffix, bias, input_scale, tracks_gradients in (
        ("", False, None, False),
        ("-bias", True, None, False),
        ("-quantized-input", False, 448.0, False),
        ("-bias-tracking-gradients", True, None, True),
    ):
        linear = torch.nn.Linear(2048, 2048, bias, x.device, x.dtype)
        layer = nvfp4.NVFP4Linear.from_linear(linear, input_scale)
        yield _LAYERS + suffix, partial(layer, x), partial(linear, x), tracks_gradients


def _seconds_with_no_cache(kernel: ModuleType, call: Callable[[], object]) -> float:
    with kernel._runtime.rehearsal.rehearsing() as plans:
        call()
    for launch in (launch for plan in plans for launch in plan.launches):
        launch.kernel.device_caches.clear()
    kernel._runtime.operation.forget_plans()
    with tempfile.TemporaryDirectory() as cache, mock.patch.dict(os.environ, TRITON_CACHE_DIR=cache):
        start = time.perf_counter()
        call()
        return time.perf_counter() - start
