"""Timing a whole model on these kernels beside each of its framework's own settings."""

import math
import re
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .cached import load
from .paths import name_paths, watching_launches

# A compiled model compiles in its first run, and may still capture graphs in its second.
_WARM_RUNS = 2
_ROUNDS = 7
# A setting this much slower than the fastest after two rounds is not timed again.
_HOPELESS = 1.25
# How much farther than stock we may be from a float32 model. Its weights are stock's, which adds a rounding to ours.
_MOST_ERROR_RATIO = 1.5


@dataclass(frozen=True)
class Entrant:
    # Runs the model, and gives the seconds of one step.
    time_step: Callable[[], float]
    # Runs it so that every entrant should give the same.
    output: Callable[[], Tensor]


@dataclass(frozen=True)
class Contest:
    kernel: str
    ours: Entrant
    stock: Mapping[str, Entrant]
    # The largest relative L2 distance between outputs at which times are compared. Rounding adds up over the layers.
    most_distance: float = 0.05
    # The stock model's output in float32, which judges instead where a model is so deep that rounding exceeds that.
    exact_output: Callable[[], Tensor] | None = None
    # Runs our model, and gives the most that it alone took of the GPU's memory.
    peak_bytes: Callable[[], int] | None = None


def clock() -> float:
    """The time at which the GPU has finished all that it was given."""
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


@torch.no_grad()
def hold(contest: Contest, skipped_settings: re.Pattern[str]) -> dict[str, Any]:
    """A record like a kernel's, with the stock settings as its peers."""
    stock, failed = {}, {}
    for name, entrant in contest.stock.items():
        if skipped_settings.search(name):
            continue
        try:
            _warm(entrant)
        except RuntimeError as failure:  # out of memory, or a back end that refuses these heads
            failed[name] = repr(failure)
        else:
            stock[name] = entrant
    load(contest.kernel)
    paths: set[str | None] = set()
    with watching_launches(lambda launch: paths.add(launch.path)):
        _warm(contest.ours)

    ours, times = _fastest_runs(contest.ours, stock)
    peers = {name: {"us": seconds * 1e6} for name, seconds in times.items()}
    record: dict[str, Any] = {"us": ours * 1e6, "peers": peers, "failed_peers": failed}
    record["path"] = name_paths({path for path in paths if path})
    if contest.peak_bytes:
        record["peak_memory_bytes"] = contest.peak_bytes()
    if not paths:
        return record | {"wrong": f"{contest.kernel} never ran"}
    if not peers:
        return record
    fastest = min(peers, key=lambda name: peers[name]["us"])
    output, expected = contest.ours.output(), stock[fastest].output()
    distance = peers[fastest]["distance"] = _distance(output, expected)
    agrees = distance <= contest.most_distance
    if not agrees and contest.exact_output:
        exact = contest.exact_output()
        record["error"], peers[fastest]["error"] = _distance(output, exact), _distance(expected, exact)
        agrees = record["error"] <= _MOST_ERROR_RATIO * peers[fastest]["error"]
    if not agrees:
        return record | {"wrong": f"relative L2 distance {distance:.1e} from {fastest}"}
    return record | {"speedup": peers[fastest]["us"] / record["us"]}


def _fastest_runs(ours: Entrant, stock: Mapping[str, Entrant]) -> tuple[float, dict[str, float]]:
    """In turns, so that a hot card slows all alike. A busy host only adds time, and for seconds on end."""
    our_best, best = math.inf, dict.fromkeys(stock, math.inf)
    for turn in range(_ROUNDS):
        for name, entrant in stock.items():
            if turn < 2 or best[name] <= _HOPELESS * min(best.values()):
                best[name] = min(best[name], entrant.time_step())
        our_best = min(our_best, ours.time_step())
    return our_best, best


def _distance(output: Tensor, expected: Tensor) -> float:
    return ((output.float() - expected.float()).norm() / expected.float().norm()).item()


def _warm(entrant: Entrant) -> None:
    for _ in range(_WARM_RUNS):
        entrant.time_step()


def describe(name: str, record: dict[str, Any]) -> str:
    line = f"{name:<52} {record['path']:<9}{record['us'] / 1e3:9.2f} ms a step"
    if "peak_memory_bytes" in record:
        line += f" in {record['peak_memory_bytes'] / 1e9:.1f} GB"
    line += "".join(f"  {setting} {timed['us'] / 1e3:.2f} ms" for setting, timed in record["peers"].items())
    line += "".join(f"  {setting} FAILED {failure}" for setting, failure in record["failed_peers"].items())
    if "wrong" in record:
        return f"{line}  WRONG {record['wrong']}"
    return f"{line}  {record['speedup']:.2f}x best stock" if "speedup" in record else f"{line}  no stock setting"
