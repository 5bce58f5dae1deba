"""The one call's race and the `kernels benchmark` script run, at a small size."""

import re
import runpy
from types import SimpleNamespace

import pytest
import torch

from dropin import bench
from dropin.project import ROOT
from dropin.suites.indexer import lookup_benchmarks


@pytest.mark.parametrize("make_workload", [lookup_benchmarks.prefill, lookup_benchmarks.decode])
def test_the_chained_peers_choose_our_keys(indexer, device, monkeypatch, set_timer, make_workload):
    set_timer(6.0, 3.0)
    schedule = {name: getattr(indexer, name) for name in ("get_num_sms", "get_paged_mqa_logits_metadata")}
    peer = SimpleNamespace(**vars(indexer.reference) | schedule)
    monkeypatch.setattr(bench, "find_spec", lambda _: True)
    monkeypatch.setattr(bench, "peak_memory", lambda _: 0)
    for module in (bench, lookup_benchmarks):
        monkeypatch.setattr(module, "import_module", lambda _: peer)
    torch.manual_seed(0)
    with torch.device(device):
        workload = make_workload(indexer, heads=4, batch=2, queries=2, keys=40, k=8)

    record = bench.race(indexer, workload, re.compile("SGLang|DeepSelect"))

    assert (record["failed_peers"], record.get("wrong"), record["speedup"]) == ({}, None, 2.0)


@pytest.mark.parametrize("workload", ["prefill", "decode"])
def test_kernels_benchmark_script(indexer, device, workload):
    benchmark = runpy.run_path(str(ROOT / "kernels/indexer/benchmarks/benchmark.py"))["Indexer"]()
    benchmark.kernel, benchmark.device = indexer, device
    benchmark.heads, benchmark.k, benchmark.queries, benchmark.batch, benchmark.length = 4, 8, 3, 2, 64
    torch.manual_seed(benchmark.seed)
    getattr(benchmark, f"setup_{workload}")()
    getattr(benchmark, f"benchmark_{workload}")()
    assert torch.equal(benchmark.out, getattr(benchmark, f"verify_{workload}")())
