"""Both sets of benchmarks run, at a small size."""

import re
import runpy

import pytest
import torch

from dropin import bench
from dropin.project import ROOT
from dropin.suites.nvfp4 import benchmarks
from dropin.suites.nvfp4.cases import Linear, Product


@pytest.mark.parametrize("case", [Product(200, 32, 64), Linear(3, 32, 64, bias=None)])
def test_race_against_cublas_on_a_sample_of_rows(nvfp4, device, monkeypatch, set_timer, case):
    monkeypatch.setattr("dropin.problem._FULLY_COMPARED_ELEMENTS", 0)
    set_timer(1.0)
    torch.manual_seed(0)
    with torch.device(device):
        workload = benchmarks.product(nvfp4, case)
    record = bench.race(nvfp4, workload, re.compile("Humming"))
    assert list(record["peers"]) == ["cuBLAS bf16"] and record["speedup"] == 1.0


@pytest.mark.parametrize("workload", ["decode", "prefill", "quantize"])
def test_kernels_benchmark_script(nvfp4, device, workload):
    script = runpy.run_path(str(ROOT / "kernels/nvfp4/benchmarks/benchmark.py"))["Projection"]()
    script.kernel, script.device, script.rows, script.columns, script.depth = nvfp4, device, 20, 32, 64
    torch.manual_seed(0)
    getattr(script, f"setup_{workload}")()
    getattr(script, f"benchmark_{workload}")()
    assert torch.allclose(script.out, getattr(script, f"verify_{workload}")(), atol=1e-2)
