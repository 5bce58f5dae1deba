"""What `dropin bench --sweep` flags, with a made-up timer."""

import json
import re
from dataclasses import replace

import pytest

from dropin import sweep
from dropin.project import kernel_names
from dropin.suites import kernel_cases
from dropin.suites.sconv.cases import Decode
from dropin.workload import Curve, Peer, Workload

from .harness.processes import output_of

NO_PEER = re.compile("^$")


@pytest.fixture
def sconv(load_kernel):
    return load_kernel("sconv")


def decode(kernel, batch, peer_module=None, error=0):
    def bind(_, problem):
        return lambda: [result + error for result in problem.call(kernel.reference)]

    peers = [Peer("Theirs", peer_module, bind)] if peer_module else []
    return Workload(Decode(batch, irregular=False).build(kernel), 0, 0, peers)


def flags_of(points):
    return {value: sweep.flags(point) for value, point in points.items() if sweep.flags(point)}


def test_a_call_is_held_against_every_larger_one(sconv, device, set_timer):
    curve = Curve.of(decode, batch=(1, 2, 3, 4))
    set_timer(10.4, 15.0, 16.0, 10.0)
    assert flags_of(sweep.walk(sconv, curve, NO_PEER, device)) == {
        "2": ["SLOW: 1.50 times the time of a larger call"],
        "3": ["SLOW: 1.60 times the time of a larger call"],
    }
    assert not flags_of(sweep.walk(sconv, replace(curve, grows=False), NO_PEER, device))


def test_of_the_peers_only_torch_is_timed(sconv, device, set_timer):
    curve = Curve.of(lambda kernel, module: decode(kernel, 1, module), grows=False, module=("torch.nn", "json"))
    set_timer(5.0, 10.0, 10.0)
    points = sweep.walk(sconv, curve, NO_PEER, device)
    assert flags_of(points) == {"torch.nn": ["SLOW: 2.00 times the time of torch"]}
    assert points["json"]["peers"] == {}
    assert sweep.summary({"curve": points}) == "1 of 2 calls flagged"


def test_a_wrong_result_is_flagged_and_beats_no_call(sconv, device, set_timer):
    curve = Curve.of(lambda kernel, error: decode(kernel, 1, "torch", error), error=(0, 9))
    set_timer(10.0, 10.0, 1.0, 1.0)
    [(value, [flag])] = flags_of(sweep.walk(sconv, curve, NO_PEER, device)).items()
    assert value == "9" and flag.startswith("WRONG relative L2 distance")


def test_curves_are_drawn_with_their_points_and_peers(tmp_path):
    chart = pytest.importorskip("dropin.chart")
    points = {"257": {"us": 9.0, "peers": {"cuBLAS": {"us": 4.0}}, "speedup": 0.4}, "512": {"us": 8.0, "peers": {}}}
    report = {"device": "A card", "versions": {"torch": "1"}, "curves": {f"one/axis-{i}": points for i in range(5)}}
    chart.draw_curves(report, tmp_path / "curves.svg")
    texts = set(re.findall(r">([^<>]+)</text>", (tmp_path / "curves.svg").read_text()))
    assert {"one/axis-4", "257", "cuBLAS", "ours", "A card, torch 1"} <= texts


def test_every_kernel_is_swept():
    curves = kernel_cases("sweeps")
    assert {name.partition("/")[0] for name in curves} == set(kernel_names())
    assert all(len(curve.points) > 1 for curve in curves.values())


@pytest.mark.gpu
def test_the_command_saves_what_it_prints(tmp_path):
    output = output_of("-m", "dropin", "bench", "--sweep", "sconv/decode-batch", "--json", tmp_path / "curves.json")
    [(name, points)] = json.loads((tmp_path / "curves.json").read_text())["curves"].items()
    assert sweep.describe(name, points) in output
    assert all(point["us"] > 0 and point["error_over_allowed"] <= 1 for point in points.values())
