"""`dropin bench --sweep`: walk each operation's axes, and flag calls that a larger one, or torch's own, beats."""

import re
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from tqdm import tqdm

from .bench import race
from .loading import load, local_builds
from .reports import new_report, require_outputs, save_report
from .suites import kernel_cases, matching
from .workload import Curve, Workload

# Two timings of one short call differ by up to this.
_NOISE = 1.05
_MILLISECONDS_A_POINT = 15

Points = dict[str, dict[str, Any]]


def sweep(
    pattern: re.Pattern[str], skipped_peers: re.Pattern[str], json_path: Path | None, chart_path: Path | None = None
) -> None:
    require_outputs(json_path, chart_path)
    curves: dict[str, Curve] = matching(pattern, kernel_cases("sweeps"))
    report: dict[str, Any] = new_report() | {"curves": {}}
    with local_builds():
        for name, curve in tqdm(curves.items(), unit="curve"):
            points = report["curves"][name] = walk(load(name.partition("/")[0]), curve, skipped_peers, "cuda")
            tqdm.write(describe(name, points))
            save_report(report, json_path)
    print(summary(report["curves"]))
    if chart_path:
        from .chart import draw_curves

        draw_curves(report, chart_path)
    if wrong := [name for name, points in report["curves"].items() if any("wrong" in p for p in points.values())]:
        sys.exit(f"wrong results: {', '.join(wrong)}")


def walk(kernel: ModuleType, curve: Curve, skipped_peers: re.Pattern[str], device: str) -> Points:
    measure = partial(_measure, kernel, skipped_peers, device)
    points = {str(value): measure(make_workload) for value, make_workload in curve.points.items()}
    right = [point for point in points.values() if "wrong" not in point]
    for position, point in enumerate(right[:-1] if curve.grows else ()):
        point["over_larger"] = point["us"] / min(larger["us"] for larger in right[position + 1 :])
    return points


def _measure(
    kernel: ModuleType, skipped_peers: re.Pattern[str], device: str, make_workload: Callable[[ModuleType], Workload]
) -> dict[str, Any]:
    torch.manual_seed(0)
    with torch.device(device):
        workload = make_workload(kernel)
    return race(kernel, workload.beside_torch_alone(), skipped_peers, _MILLISECONDS_A_POINT)


def flags(point: dict[str, Any]) -> list[str]:
    if "wrong" in point:
        return [f"WRONG {point['wrong']}"]
    ratios = {"a larger call": point.get("over_larger", 1), "torch": 1 / point.get("speedup", 1)}
    return [f"SLOW: {ratio:.2f} times the time of {other}" for other, ratio in ratios.items() if ratio > _NOISE]


def describe(name: str, points: Points) -> str:
    lines = [name]
    for value, point in points.items():
        peers = [f"{peer} {result['us']:.1f} us" for peer, result in point["peers"].items()]
        lines.append("  ".join([f"  {value:>14} {point['path']:<9}{point['us']:9.1f} us", *peers, *flags(point)]))
    return "\n".join(lines)


def summary(curves: dict[str, Points]) -> str:
    points = [point for curve in curves.values() for point in curve.values()]
    return f"{sum(bool(flags(point)) for point in points)} of {len(points)} calls flagged"
