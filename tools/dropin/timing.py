"""Time and memory on a GPU."""

import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .aliases.replacements import replace

HOST_CALLS = 300
MILLISECONDS_A_CASE = 100
# So few calls never fill the driver's queue, which would make the host wait for the GPU.
_CALLS_IN_A_BURST = 10


def microseconds(call: Callable[[], object], milliseconds: int = MILLISECONDS_A_CASE) -> float:
    """Median GPU time of one call; the L2 cache is flushed before each timed run."""
    from triton.testing import do_bench

    return do_bench(call, warmup=milliseconds // 5, rep=milliseconds, return_mode="median") * 1e3


def host_microseconds(calls: Sequence[Callable[[], object]]) -> float:
    """The time until a call returns, without waiting for the GPU: the median of the bursts' means."""
    means = []
    for first in range(0, len(calls), _CALLS_IN_A_BURST):
        burst = calls[first : first + _CALLS_IN_A_BURST]
        torch.cuda.synchronize()
        start = time.perf_counter()
        for call in burst:
            call()
        means.append((time.perf_counter() - start) / len(burst))
    return statistics.median(means) * 1e6


def alias_ratio(function: Callable[..., object], arguments: dict[str, Any]) -> float:
    """The host's time through the replacement of an installed original, over the direct call's."""
    calls = [partial(one, **arguments) for one in (replace("upstream", "f", function, function), function)]
    ratios = []
    # In turns, since a host's speed drifts by more than the difference.
    for _ in range(HOST_CALLS // _CALLS_IN_A_BURST):
        aliased, direct = (host_microseconds([call] * _CALLS_IN_A_BURST) for call in calls)
        ratios.append(aliased / direct)
    return statistics.median(ratios)


def time_call(
    call: Callable[[], list[Tensor]], use_graph: bool, milliseconds: int = MILLISECONDS_A_CASE
) -> tuple[float, list[Tensor]]:
    """The call's time, and what it then writes into memory that held NaN.

    A call shorter than its own launch overhead should be replayed from a CUDA graph.
    """
    torch.cuda.empty_cache()  # or `torch.empty` could hand back another entrant's right answer
    _spoil(call())
    if not use_graph:
        duration = microseconds(call, milliseconds)
        _spoil(call())
        return duration, call()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = call()
    duration = microseconds(graph.replay, milliseconds)
    _spoil(results)
    graph.replay()
    return duration, results


def peak_memory(call: Callable[[], object]) -> int:
    """The most bytes that the call holds at once from torch's allocator, its results included."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    call()
    return torch.cuda.max_memory_allocated() - before


def card_limits() -> tuple[float, float]:
    """This card's bfloat16 matmul FLOP/s and copy bytes/s."""
    matrix = torch.randn(8192, 8192, dtype=torch.bfloat16, device="cuda")
    source = torch.randn(1 << 29, device="cuda")
    copy = torch.empty_like(source)
    flops = 2 * 8192**3 / microseconds(lambda: matrix @ matrix) * 1e6
    return flops, 2 * source.nbytes / microseconds(lambda: copy.copy_(source)) * 1e6


def _spoil(results: list[Tensor]) -> None:
    for result in results:
        result.detach().fill_(torch.nan if result.is_floating_point() else 1)
