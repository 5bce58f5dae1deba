"""`dropin bench`: time each kernel beside its installed peers and the card's own limits, in one process."""

import gc
import json
import re
import sys
from collections.abc import Callable
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from tqdm import tqdm

from . import contest
from .loading import load, local_builds
from .parity import ParityError
from .paths import name_paths, recording_paths
from .problem import judge
from .reports import new_report, require_outputs, save_report
from .requirements import RequirementError, require_framework
from .suites import kernel_cases, matching, models
from .timing import MILLISECONDS_A_CASE, alias_ratio, card_limits, host_microseconds, peak_memory, time_call
from .workload import Call, Workload

# The host is timed on a short call for each millisecond of the timing, but on only one of those that hide it anyway.
_LONG_MICROSECONDS = 1000


def bench(
    pattern: re.Pattern[str], skipped_peers: re.Pattern[str], json_path: Path | None, chart_path: Path | None = None
) -> None:
    require_outputs(json_path, chart_path)
    cases = matching(pattern, kernel_cases("benchmarks") | models.cases())
    report = new_report()
    peak_flops, peak_bytes = card_limits()
    print(f"{report['device']}: matmul {peak_flops / 1e12:.0f} TFLOP/s, copy {peak_bytes / 1e9:.0f} GB/s")
    records: dict[str, dict[str, Any]] = {}
    report |= {"peak_flops": peak_flops, "peak_bytes": peak_bytes, "cases": records}
    with local_builds():
        for name, case in tqdm(cases.items(), unit="case"):
            torch.manual_seed(0)
            if not isinstance(case, models.ModelCase):
                records[name] = _kernel_record(name, case, skipped_peers, (peak_flops, peak_bytes))
                tqdm.write(describe(name, records[name]))
            elif lack := _lack_of(case.framework):
                tqdm.write(f"{name:<52} skipped: {lack}")
            else:
                records[name] = contest.hold(case.make("cuda"), skipped_peers)
                tqdm.write(contest.describe(name, records[name]))
                gc.collect()  # a model's modules and hooks may refer to one another
            save_report(report, json_path)
    if wrong := [name for name, record in records.items() if "wrong" in record]:
        sys.exit(f"wrong results: {', '.join(wrong)}")
    if chart_path:
        from .chart import draw_chart

        draw_chart(report, chart_path)


def _lack_of(framework: str) -> RequirementError | None:
    try:
        require_framework(framework)
    except RequirementError as lack:
        return lack
    return None


def _kernel_record(
    name: str,
    make_workload: Callable[[ModuleType], Workload],
    skipped_peers: re.Pattern[str],
    limits: tuple[float, float],
) -> dict[str, Any]:
    kernel = load(name.partition("/")[0])
    with torch.device("cuda"):
        workload = make_workload(kernel)
    peak_flops, peak_bytes = limits
    floor = max(workload.flops / peak_flops, workload.bytes / peak_bytes) * 1e6
    record = {"floor_us": floor, **race(kernel, workload, skipped_peers)}
    if record["us"] < _LONG_MICROSECONDS:
        direct = workload.problem.forward(kernel)
        record["alias_ratio"] = alias_ratio(direct.func, direct.keywords)
    return record


def chart_saved(pattern: re.Pattern[str], json_paths: list[Path], chart_path: Path) -> None:
    """One chart of several runs. Of a case that was run twice, the later file's figures count."""
    from .chart import draw_chart, require_drawable

    require_drawable(chart_path)
    reports = [_saved_report(path) for path in json_paths]
    first, *others = ((report["device"], report["versions"]) for report in reports)
    for path, setup in zip(json_paths[1:], others, strict=True):
        if setup != first:
            sys.exit(f"{path} was measured on {setup}, but {json_paths[0]} on {first}")
    cases = {name: record for report in reports for name, record in report["cases"].items() if pattern.search(name)}
    draw_chart(reports[0] | {"cases": cases}, chart_path)


def _saved_report(path: Path) -> dict[str, Any]:
    from .chart import ratios_by_kernel

    try:
        saved = json.loads(path.read_bytes())
        report = {"device": saved["device"], "versions": dict(saved["versions"]), "cases": saved["cases"]}
        ratios_by_kernel(report)  # here, a faulty record can still be traced to its file
    except (ArithmeticError, AttributeError, KeyError, TypeError, ValueError) as fault:
        sys.exit(f"{path} is not a whole report from `dropin bench --json`: {type(fault).__name__}: {fault}")
    return report


def race(
    kernel: ModuleType, workload: Workload, skipped_peers: re.Pattern[str], milliseconds: int = MILLISECONDS_A_CASE
) -> dict[str, Any]:
    """Time the peers, then the kernel. A result that misses the reference or any peer earns no speed-up."""
    problem = workload.problem
    peers, peer_outputs, failed_peers = {}, {}, {}
    for peer in workload.peers:
        if skipped_peers.search(peer.name) or not find_spec(peer.module.partition(".")[0]):
            continue
        try:
            figures, results = _measure(peer.bind(import_module(peer.module), problem), workload, milliseconds)
        except Exception as failure:  # a peer may not support this GPU or this torch, and fails in its own way
            failed_peers[peer.name] = repr(failure)
        else:
            peers[peer.name] = figures
            peer_outputs[peer.name] = [result.clone() for result in results[: workload.compared_outputs]]

    with recording_paths() as taken:
        problem.call(kernel)
    figures, results = _measure(problem.bind(kernel), workload, milliseconds)
    record: dict[str, Any] = {**figures, "flops": workload.flops, "bytes": workload.bytes}
    record |= {"path": name_paths(taken), "peers": peers, "failed_peers": failed_peers}
    try:
        # The timed calls built on one another's updates, whereas the reference starts afresh.
        record["error_over_allowed"] = judge(kernel, problem, problem.call(kernel) if problem.updated else results)
        for name, outputs in peer_outputs.items():
            distance = _distance(workload.in_order(results), workload.in_order(outputs), workload.compared_elements)
            if not distance <= workload.most_distance:
                raise ParityError(f"relative L2 distance {distance:.1e} from {name}")
            peers[name]["distance"] = distance
    except ParityError as failure:
        return {**record, "wrong": str(failure)}
    if peers:
        record["speedup"] = min(peer["us"] for peer in peers.values()) / record["us"]
        record["eager_speedup"] = min(map(_eager_microseconds, peers.values())) / _eager_microseconds(record)
    return record


def _eager_microseconds(figures: dict[str, Any]) -> float:
    """Calls in a loop go at the pace of the slower side, host or GPU."""
    return max(figures["us"], figures["host_us"])


def _measure(call: Call, workload: Workload, milliseconds: int) -> tuple[dict[str, float], list[Tensor]]:
    def repeat() -> list[Tensor]:
        for _ in range(workload.repeats):
            results = call()
        return results

    time, results = time_call(repeat, workload.use_graph, milliseconds)
    host = host_microseconds([call] * (milliseconds if time < _LONG_MICROSECONDS else 1))
    memory = {"peak_memory": peak_memory(call)} if workload.measure_memory else {}
    return {"us": time / workload.repeats, "host_us": host} | memory, results


def _distance(ours: list[Tensor], theirs: list[Tensor], compared: Tensor | None) -> float:
    """The largest relative L2 distance of any output, or NaN if any is."""
    distances = []
    for pair in zip(ours, theirs, strict=False):
        result, output = (x.float() if compared is None else x.float().where(compared, 0) for x in pair)
        distances.append((result - output).norm() / output.norm())
    return torch.stack(distances).max().item()


def describe(name: str, record: dict[str, Any]) -> str:
    time = record["us"]
    line = f"{name:<52} {record['path']:<9}{time:9.1f} us {record['flops'] / time / 1e6:4.0f} TFLOP/s"
    line += f" {record['bytes'] / time / 1e3:5.0f} GB/s {record['floor_us'] / time:4.0%} of limit{_memory(record)}"
    line += f"  host {record['host_us']:.0f} us"
    line += f" ({record['alias_ratio']:.2f}x through an alias)" if "alias_ratio" in record else ""
    line += "".join(f"  {peer} {result['us']:.1f} us{_memory(result)}" for peer, result in record["peers"].items())
    line += "".join(f"  {peer} FAILED {failure}" for peer, failure in record["failed_peers"].items())
    if "wrong" in record:
        return f"{line}  WRONG {record['wrong']}"
    if "speedup" not in record:
        return f"{line}  no peer"
    return f"{line}  {record['speedup']:.2f}x best peer, {record['eager_speedup']:.2f}x eager"


def _memory(figures: dict[str, Any]) -> str:
    return f" (peak {figures['peak_memory'] / 2**20:.0f} MiB)" if "peak_memory" in figures else ""
