"""Timing a whole model on these kernels beside each of its framework's own settings."""

import re
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from .cached import load
from .paths import name_paths, watching_launches

# A compiled model compiles in its first run, and may still capture graphs in its second.
_WARM_RUNS = 2
_ROUNDS = 5
# A setting this much slower than the fastest in the first round is not timed again.
_HOPELESS = 1.25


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

    # In turns, so that a busy host or a hot card slows all alike.
    times: dict[str, list[float]] = defaultdict(list)
    contenders = list(stock)
    for _ in range(_ROUNDS):
        for name in contenders:
            times[name].append(stock[name].time_step() * 1e6)
        times[""].append(contest.ours.time_step() * 1e6)
        contenders = [name for name in stock if times[name][0] <= _HOPELESS * min(times[other][0] for other in stock)]
    peers = {name: {"us": statistics.median(times[name])} for name in stock}
    record: dict[str, Any] = {"us": statistics.median(times[""]), "peers": peers, "failed_peers": failed}
    record["path"] = name_paths({path for path in paths if path})
    if not paths:
        return record | {"wrong": f"{contest.kernel} never ran"}
    if not peers:
        return record
    fastest = min(peers, key=lambda name: peers[name]["us"])
    expected = stock[fastest].output().float()
    distance = ((contest.ours.output().float() - expected).norm() / expected.norm()).item()
    if not distance <= contest.most_distance:
        return record | {"wrong": f"relative L2 distance {distance:.1e} from {fastest}"}
    peers[fastest]["distance"] = distance
    return record | {"speedup": peers[fastest]["us"] / record["us"]}


def _warm(entrant: Entrant) -> None:
    for _ in range(_WARM_RUNS):
        entrant.time_step()


def describe(name: str, record: dict[str, Any]) -> str:
    line = f"{name:<52} {record['path']:<9}{record['us'] / 1e3:9.2f} ms a step"
    line += "".join(f"  {setting} {timed['us'] / 1e3:.2f} ms" for setting, timed in record["peers"].items())
    line += "".join(f"  {setting} FAILED {failure}" for setting, failure in record["failed_peers"].items())
    if "wrong" in record:
        return f"{line}  WRONG {record['wrong']}"
    return f"{line}  {record['speedup']:.2f}x best stock" if "speedup" in record else f"{line}  no stock setting"
