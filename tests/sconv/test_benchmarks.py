"""Both sets of benchmarks run, at a small size."""

import re
import runpy

import pytest
import torch

from dropin import bench
from dropin.project import ROOT
from dropin.suites.sconv import benchmarks
from dropin.suites.sconv.cases import Decode


def test_race_times_repeated_updates_and_judges_a_fresh_one(sconv, device, monkeypatch, set_timer):
    set_timer(6.0, 3.0)
    monkeypatch.setattr(bench, "find_spec", lambda _: True)
    monkeypatch.setattr(bench, "import_module", lambda _: sconv.reference)
    torch.manual_seed(0)
    with torch.device(device):
        workload = benchmarks.serve(sconv, Decode(2, irregular=False), size=1, repeats=3)

    record = bench.race(sconv, workload, re.compile("^$"))

    assert (record["us"], record["failed_peers"], record.get("wrong"), record["speedup"]) == (1.0, {}, None, 2.0)


@pytest.mark.parametrize("workload", ["prefill", "decode"])
def test_kernels_benchmark_script(sconv, device, workload):
    benchmark = runpy.run_path(str(ROOT / "kernels/sconv/benchmarks/benchmark.py"))["ShortConvolution"]()
    benchmark.kernel, benchmark.device = sconv, device
    benchmark.channels, benchmark.prompts, benchmark.prompt_length, benchmark.batch = 16, 2, 5, 3
    torch.manual_seed(benchmark.seed)
    getattr(benchmark, f"setup_{workload}")()
    for _ in range(2):
        getattr(benchmark, f"benchmark_{workload}")()
        torch.testing.assert_close(benchmark.out, getattr(benchmark, f"verify_{workload}")(), atol=1e-2, rtol=0)
