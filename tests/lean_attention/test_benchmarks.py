"""Both sets of benchmarks run, at a small size."""

import re
import runpy
from dataclasses import replace

import pytest
import torch

from dropin import bench
from dropin.project import ROOT
from dropin.suites.lean_attention import benchmarks

from . import cases


@pytest.mark.parametrize(("splits", "names"), [(None, ["SGLang 8 splits"]), (2, ["SGLang 2 splits"])])
def test_race_with_a_peer_of_sglangs_interface(lean, device, monkeypatch, set_timer, splits, names):
    monkeypatch.setenv("SGLANG_FORCE_LEAN_GRID_CU_MULT", "0.02")
    set_timer(1.0)
    monkeypatch.setattr(bench, "find_spec", lambda _: True)
    monkeypatch.setattr(bench, "import_module", lambda _: lean)
    torch.manual_seed(0)
    with torch.device(device):
        workload = benchmarks.decode(lean, heads=4, kv_heads=1, lengths=[70], splits=splits)

    record = bench.race(lean, replace(workload, peers=workload.peers[:1]), re.compile("^$"))

    assert (list(record["peers"]), record["failed_peers"], record.get("wrong")) == (names, {}, None)


@pytest.mark.slow
def test_flash_mla_is_given_the_same_problem(lean, device, set_timer):
    set_timer(1.0)
    torch.manual_seed(0)
    with torch.device(device):
        workload = benchmarks.simple(lean, cases.simple(lengths=(70, 3), kv_dtype=cases.E4M3, **cases.MLA))

    record = bench.race(lean, workload, re.compile("^$"))

    assert (list(record["peers"]), record["failed_peers"], record.get("wrong")) == (["our flash-mla"], {}, None)


@pytest.mark.parametrize("workload", ["uniform", "ragged", "ragged_fp8"])
def test_kernels_benchmark_script(lean, device, workload):
    benchmark = runpy.run_path(str(ROOT / "kernels/lean-attention/benchmarks/benchmark.py"))["DecodeAttention"]()
    benchmark.kernel, benchmark.device = lean, device
    benchmark.uniform_lengths = benchmark.ragged_lengths = (70,)
    torch.manual_seed(benchmark.seed)
    getattr(benchmark, f"setup_{workload}")()
    getattr(benchmark, f"benchmark_{workload}")()
    torch.testing.assert_close(benchmark.out, getattr(benchmark, f"verify_{workload}")(), atol=2e-3, rtol=1 / 128)
