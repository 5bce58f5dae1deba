"""Planning calls without running them: to ask which path they take, or to compile for them."""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import contextmanager
from typing import Any

import torch

from .checks import check_integer
from .device import INTERPRETED
from .launch import launcher_of
from .operation import REHEARSED
from .plan import Choice, Plan
from .steps import Launch


@contextmanager
def rehearsing() -> Iterator[list[Plan]]:
    """This thread's calls are checked and planned, but launch nothing, write nothing, and return zeros."""
    plans: list[Plan] = []
    token = REHEARSED.set(plans)
    try:
        # Or a backward pass would run, for real, on another thread.
        with torch.autograd.set_multithreading_enabled(False):
            yield plans
    finally:
        REHEARSED.reset(token)


def explain(function: Callable[..., object], /, *args: Any, **kwargs: Any) -> list[Choice]:
    """The path that each of this kernel's operations takes in `function(*args, **kwargs)`, and why no faster one.

    `function` is one of the kernel's own, or anything that calls them. Those calls compile and launch nothing, and
    return zeros.
    """
    with rehearsing() as plans:
        function(*args, **kwargs)
    return [choice for plan in plans for choice in plan.choices]


def warm_up(function: Callable[[int], object], up_to: int, *, workers: int | None = None, progress: bool = True) -> int:
    """Compile and load all that this kernel needs for `function(1)` to `function(up_to)`.

    Args:
        function: makes your calls at one size, such as `lambda rows: layer(x[:rows])`. This kernel's calls in it
            launch nothing, and return zeros.
        workers: the threads that compile; by default one for each core.
        progress: whether to show progress bars.

    Returns:
        The number of binaries, those compiled earlier included.
    """
    from torch.hub import tqdm

    check_integer("up_to", up_to, least=1)
    if workers is not None:
        check_integer("workers", workers, least=1)
    distinct: dict[tuple[Any, ...], tuple[Launch, torch.device]] = {}
    with rehearsing() as plans, tqdm(total=up_to, unit="size", disable=not progress) as bar:
        for size in range(1, up_to + 1):
            function(size)
            for plan in plans:
                for launch in () if INTERPRETED else plan.launches:
                    distinct[plan.torch_device, variant_of(launch)] = launch, plan.torch_device
            plans.clear()
            bar.update(1)
    with (
        ThreadPoolExecutor(workers or len(os.sched_getaffinity(0))) as threads,
        tqdm(total=len(distinct), unit="binary", disable=not progress) as bar,
    ):
        for loaded in as_completed([threads.submit(_load, *each) for each in distinct.values()]):
            loaded.result()
            bar.update(1)
    return len(distinct)


def variant_of(launch: Launch) -> tuple[Any, ...]:
    """Equal for launches that share a binary. Two Triton functions may print alike, so those count by identity."""
    functions = [id(value) for value in (launch.kernel, *launch.specimens.values()) if callable(value)]
    return *functions, repr(launch.specimens), repr(launch.options)


def _load(launch: Launch, device: torch.device) -> None:
    with torch.cuda.device(device.index if device.type == "cuda" else -1):
        launcher_of(launch)
