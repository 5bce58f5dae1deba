"""`dropin check`: load each kernel through `get_kernel`, run it on every path and print a parity table."""

import re
import sys
from types import ModuleType

from .loading import choose_device, load, local_builds
from .parity import ParityError
from .paths import available_paths, name_card, name_paths, taking
from .problem import Problem, judge, make_problem, poisoned_allocations
from .suites import select
from .timing import time_call

_ROW = "{:<44} {:<9} {:>15} {:>11}  {}"


def check(pattern: re.Pattern[str]) -> None:
    device = choose_device()
    on_gpu = device == "cuda"
    cases = select("checks", pattern, on_gpu)
    failures = 0
    with local_builds():
        print(name_card() if on_gpu else "Triton's interpreter, on the CPU")
        print(_ROW.format("case", "path", "error/allowed", "time", "result"))
        for name, case in cases.items():
            kernel = load(name.partition("/")[0])
            problem = make_problem(name, case, kernel, device)
            for path in available_paths(device):
                if path == "portable" or any(path in taken for taken in problem.allowed_paths(path)):
                    failures += not _print_row(name, kernel, problem, path, on_gpu)
    if failures:
        sys.exit(f"{failures} failed")


def _print_row(name: str, kernel: ModuleType, problem: Problem, path: str, timed: bool) -> bool:
    with taking(path) as taken:
        with poisoned_allocations():
            results = problem.call(kernel)
        time = f"{time_call(problem.bind(kernel), use_graph=True)[0]:.1f} us" if timed else "-"
    try:
        share, verdict = judge(kernel, problem, results), "ok"
        error = f"{share:.2f}" if any(problem.outputs.values()) else "exact"
    except ParityError as failure:
        error, verdict = "-", f"FAILED {failure}"
    print(_ROW.format(name, name_paths(taken), error, time, verdict), flush=True)
    return verdict == "ok"
