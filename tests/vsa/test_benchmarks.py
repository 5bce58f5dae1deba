"""Both sets of benchmarks run, at a small size."""

import os
import re
import runpy
from types import SimpleNamespace

import pytest
import torch

from dropin import bench
from dropin.project import ROOT
from dropin.suites.vsa import benchmarks


@pytest.fixture
def race(vsa, device, monkeypatch, set_timer):
    """Races a small workload against a stand-in for FastVideo, judging a sample of heads as at real sizes."""
    monkeypatch.setattr("dropin.problem._FULLY_COMPARED_ELEMENTS", 0)
    set_timer(1.0)
    monkeypatch.setattr(bench, "peak_memory", lambda call: 3 << 20)
    monkeypatch.setattr(bench, "find_spec", lambda _: True)

    def run(peer, make_workload, **shape):
        monkeypatch.setattr(bench, "import_module", lambda _: peer)
        torch.manual_seed(0)
        with torch.device(device):
            workload = make_workload(vsa, heads=2, **shape)
        record = bench.race(vsa, workload, re.compile("^$"))
        assert record["failed_peers"] == {}
        return record

    return run


def test_training_race_ignores_padding_and_compares_gradients(vsa, race):
    def attend(q, *others):
        """Both peers write NaN in the padding, and the Triton one doubles q's gradient."""
        if os.environ["FASTVIDEO_VSA_TRITON"] == "1":
            q = 2 * q - q.detach()
        out = vsa.reference.video_sparse_attn(q, *others).to(q.dtype)
        return out + torch.where(torch.arange(64, device=q.device)[:, None] < 32, 0, torch.nan)

    record = race(SimpleNamespace(video_sparse_attn=attend), benchmarks.operator, grid=(2, 4, 4), topk=1, train=True)

    assert record["error_over_allowed"] <= 1 and record["peers"]["FastVideo CUDA"]["distance"] < 1e-2
    assert record["wrong"] == "relative L2 distance 5.0e-01 from FastVideo Triton"
    assert bench.describe("case", {"floor_us": 1.0, **record}).count("(peak 3 MiB)") == 3


@pytest.mark.parametrize("make_workload", [benchmarks.block_mean, benchmarks.topk_mask])
def test_stage_races(vsa, race, make_workload):
    record = race(vsa.reference, make_workload, tiles=10)
    assert (record["path"], record["speedup"], record["peak_memory"]) == ("portable", 1.0, 3 << 20)


@pytest.mark.parametrize("workload", ["forward", "train"])
def test_kernels_benchmark_script(vsa, device, workload):
    benchmark = runpy.run_path(str(ROOT / "kernels/vsa/benchmarks/benchmark.py"))["VideoAttention"]()
    benchmark.kernel, benchmark.device, benchmark.heads, benchmark.grid = vsa, device, 1, (4, 4, 4)
    torch.manual_seed(benchmark.seed)
    getattr(benchmark, f"setup_{workload}")()
    getattr(benchmark, f"benchmark_{workload}")()
    torch.testing.assert_close(benchmark.out, getattr(benchmark, f"verify_{workload}")(), atol=5e-3, rtol=1 / 64)
