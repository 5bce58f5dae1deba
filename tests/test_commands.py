"""`dropin check` and `dropin bench`."""

import json
import re
import sys
from dataclasses import replace
from importlib.machinery import ModuleSpec
from types import ModuleType
from xml.etree import ElementTree

import pytest
import torch

from dropin import bench, check
from dropin.parity import ParityError
from dropin.suites.flash_mla import benchmarks
from dropin.workload import Peer

from .harness.processes import output_of, run_python

NO_PEER = re.compile("^$")


@pytest.mark.host
def test_check_fails_on_a_wrong_result(load_kernel, monkeypatch, capsys):
    load_kernel("flash-mla")  # or later tests would be left with a module from the command's temporary build

    def reject(*_):
        raise ParityError("out: wrong")

    monkeypatch.setattr(check, "judge", reject)
    with pytest.raises(SystemExit, match="1 failed"):
        check.check(re.compile("flash-mla/quantize"))
    assert "FAILED out: wrong" in capsys.readouterr().out


@pytest.mark.host
@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["check", "nothing-by-this-name"], "no case matches"), (["bench", "("], "not a regular expression")],
)
def test_bad_selection_is_explained(arguments, message):
    process = run_python("-m", "dropin", *arguments)
    assert process.returncode != 0
    assert message in process.stderr and "Traceback" not in process.stderr


@pytest.mark.gpu
def test_bench_writes_json(tmp_path):
    name = "flash-mla/sparse-b2-h128-d576-k2048"
    output = output_of("-m", "dropin", "bench", name, "--skip", ".", "--json", tmp_path / "times.json")
    record = json.loads((tmp_path / "times.json").read_text())["cases"][name]
    assert record["us"] > 0 and record["error_over_allowed"] <= 1 and record["peers"] == {}
    assert name in output


@pytest.mark.parametrize(
    ("make_workload", "shape"),
    [
        (benchmarks.prefill, {"head_dim": 576, "s_q": 2, "s_kv": 256}),
        (benchmarks.decode, {"head_dim": 576, "batch": 1, "context": 256, "arbitrary_scales": True}),
        (benchmarks.decode, {"head_dim": 512, "batch": 1, "context": 256, "extra_topk": 64}),
    ],
)
@pytest.mark.slow
def test_race_credits_only_results_that_agree(load_kernel, device, monkeypatch, set_timer, make_workload, shape):
    kernel = load_kernel("flash-mla")
    torch.manual_seed(0)
    with torch.device(device):
        workload = make_workload(kernel, heads=64, topk=64, **shape)
    set_timer(30.0, 10.0)
    installed = ModuleType("installed_peer")
    vars(installed).update({name: getattr(kernel, name) for name in kernel.__all__})
    installed.__spec__ = ModuleSpec("installed_peer", None)
    monkeypatch.setitem(sys.modules, "installed_peer", installed)
    agreeing = replace(workload.peers[0], module="installed_peer")
    absent = replace(agreeing, name="absent", module="absent_peer.kernels")
    broken = replace(agreeing, name="broken", module="installed_peer.missing")
    disagreeing = Peer("other", "installed_peer", lambda _, problem: lambda: [2 * problem.call(kernel)[0]])

    record = bench.race(kernel, replace(workload, peers=[agreeing, absent, broken]), NO_PEER)
    assert (record["speedup"], list(record["peers"]), list(record["failed_peers"])) == (3.0, ["FlashMLA"], ["broken"])
    assert "3.00x best peer, 1.50x eager" in bench.describe("case", {"floor_us": 1.0, **record})

    record = bench.race(kernel, replace(workload, peers=[disagreeing]), NO_PEER)
    assert "speedup" not in record
    assert "WRONG relative L2 distance" in bench.describe("case", {"floor_us": 1.0, **record})


def test_chart_shows_each_peer_and_no_wrong_result(tmp_path):
    chart = pytest.importorskip("dropin.chart")
    peers = {"Quick": {"us": 9.0}, "Slow": {"us": 40.0}}
    cases = {
        "one/raced": {"us": 10.0, "peers": peers, "speedup": 0.9},
        "one/mistaken": {"us": 1.0, "peers": peers, "wrong": "out: differs"},
        "two/alone": {"us": 1.0, "peers": {}},
    }
    report = {"device": "Some card", "versions": {"torch": "2"}, "cases": cases}
    assert chart.ratios_by_kernel(report) == {"one": {"raced": {"Quick": 0.9, "Slow": 4.0}}}

    chart.draw_chart(report, tmp_path / "speed.svg")
    texts = set(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert {"one", "raced", "Quick", "Slow", "0.90", "Some card, torch 2"} <= texts

    del cases["one/raced"]
    with pytest.raises(SystemExit, match="no case ran beside a peer"):
        chart.draw_chart(report, tmp_path / "none.svg")


def test_saved_runs_share_a_chart_only_if_they_shared_a_card(tmp_path):
    pytest.importorskip("matplotlib")
    record = {"us": 1.0, "peers": {"Peer": {"us": 2.0}}, "speedup": 2.0}
    paths = [tmp_path / name for name in ("first", "second", "unwanted", "elsewhere")]
    for path, card in zip(paths, "AAAB", strict=True):
        path.write_text(json.dumps({"device": card, "versions": {}, "cases": {f"kernel/{path.name}": record}}))

    bench.chart_saved(re.compile("first|second"), paths[:3], tmp_path / "speed.svg")
    texts = set(ElementTree.parse(tmp_path / "speed.svg").getroot().itertext())
    assert texts & {path.name for path in paths} == {"first", "second"}
    with pytest.raises(SystemExit, match=r"elsewhere was measured on .*B"):
        bench.chart_saved(re.compile(""), paths, tmp_path / "speed.svg")


@pytest.mark.gpu
def test_overhead_compiles_afresh():
    *_, row = output_of("-m", "dropin", "overhead", "sconv/decode-b").splitlines()
    assert re.fullmatch(r"sconv/decode-b\S+ +(?!0\.0)[\d.]+ s +[\d.]+ us +[\d.]+ x mm +- +[\d.]+ x", row), row
