"""Every kernel compiles for every target, within its memory. This proves neither results nor freedom from races."""

import json
from collections import defaultdict

import pytest
import triton

from dropin.paths import paths_of
from dropin.project import ROOT, kernel_names, python_name

from .harness.discovery import cases_of
from .harness.targets import TARGETS

TENSOR_MEMORY_COLUMNS = 512
MOST_VARIANTS_IN_A_SWEEP = {"portable": 1, "hopper": 4, "ampere": 4}
USUAL_STACK_BUDGET = (64, 64)

BUILDS = [
    (name, target, path)
    for name in kernel_names()
    for target, (backend, *_) in TARGETS.items()
    for path in (paths_of(int(target.removeprefix("sm_"))) if backend == "cuda" else ["portable"])
    if any((ROOT / "kernels" / name / "torch-ext" / python_name(name)).glob(f"*/{path}"))
]


@pytest.mark.host
@pytest.mark.parametrize(("kernel_name", "target", "wanted_path"), BUILDS)
def test_compiles(output_of_fork, kernel_name, target, wanted_path):
    output = output_of_fork("tests.harness.cross_compile", kernel_name, target, wanted_path)
    report = json.loads(output.splitlines()[-1])

    assert report["compiled"]
    backend, *_, shared_memory = TARGETS[target]
    for call in report["compiled"] + report.get("swept", []):
        paths = {launch["path"] for launch in call["launches"]} - {None}
        assert call["launches"] and paths == set(call["paths"]), call
        for launch in call["launches"]:
            assert launch["shared_memory"] <= shared_memory, call
            assert launch["tensor_memory"] <= TENSOR_MEMORY_COLUMNS, call
            assert launch["folder"] in (None, launch["path"] or "portable"), call
            if launch["folder"] == "hopper":
                on_oldest, on_later = cases_of(kernel_name).SPILL_BUDGETS[launch["name"]]
                assert launch["spills"] <= (on_oldest if triton.__version__.startswith("3.6") else on_later), launch
            else:
                on_nvidia, on_amd = cases_of(kernel_name).STACK_BUDGETS.get(launch["name"], USUAL_STACK_BUDGET)
                assert launch["stack"] <= (on_nvidia if backend == "cuda" else on_amd), launch

    variants = defaultdict(set)
    for call in report.get("swept", []):
        for launch in call["launches"]:
            variants[call["function"], launch["name"]].add(launch["hash"])
    exceptions = getattr(cases_of(kernel_name), "SWEPT_VARIANTS", {})
    for (function, name), hashes in variants.items():
        on_any_path = exceptions.get(name, MOST_VARIANTS_IN_A_SWEEP[wanted_path])
        assert len(hashes) <= exceptions.get((wanted_path, name), on_any_path), (function, name)
