"""Compiling ahead of time, and finding the binaries again in a later process."""

import json
import os

import pytest
import torch

from dropin.paths import watching_launches
from dropin.project import kernel_names

from .harness.processes import forking, run_python

COMPILING = {"TRITON_INTERPRET": "0"}


@pytest.mark.slow
def test_no_size_compiles_after_a_warm_up():
    process = run_python("-m", "tests.harness.warm_up", environment=os.environ | COMPILING)
    assert process.returncode == 0, process.stderr
    report = json.loads(process.stdout.splitlines()[-1])
    assert report["count"] == len(report["warming"]) > 1 and report["later"] == []
    assert "130/130" in process.stderr and f"{report['count']}/{report['count']}" in process.stderr


def test_a_warm_up_leaves_the_cache_alone(load_kernel, device):
    sconv, launches = load_kernel("sconv"), []
    x, weight, cache = (torch.randn(shape, device=device) for shape in ((3, 8), (8, 4), (3, 3, 8)))
    slots, before, results = torch.arange(3, device=device), cache.clone(), []

    def decode(batch):
        results.append(sconv.fused_causal_conv1d_update_decode(x[:batch], weight, cache, slots, slots[:batch] >= 0))

    with watching_launches(launches.append):
        sconv.warm_up(decode, 3, progress=False)
    assert [result.tolist() for result in results] == [[[0] * 8] * batch for batch in (1, 2, 3)]
    assert torch.equal(cache, before) and not launches
    decode(3)
    assert not torch.equal(cache, before)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [({"up_to": 0}, "up_to .* got 0"), ({"up_to": 2.5}, "up_to .* got 2.5"), ({"workers": 0}, "workers .* got 0")],
)
def test_bad_arguments(load_kernel, arguments, message):
    with pytest.raises((TypeError, ValueError), match=message):
        load_kernel("sconv").warm_up(pytest.fail, **{"up_to": 1} | arguments)


@pytest.fixture(scope="module")
def output_of_unrelated_fork():
    """Forks of one server share its hash seed and its addresses, on which a key must not depend either."""
    with forking(os.environ | COMPILING) as output_of:
        yield output_of


@pytest.mark.host(quick=True)  # without a GPU, the quick tier meets the Hopper paths only here
@pytest.mark.parametrize("kernel_name", kernel_names())
def test_the_disk_cache_does_not_depend_on_the_order_of_calls(output_of_fork, output_of_unrelated_fork, kernel_name):
    forward = json.loads(output_of_fork("tests.harness.cache_keys", kernel_name, "forward"))
    backward = json.loads(output_of_unrelated_fork("tests.harness.cache_keys", kernel_name, "backward"))
    assert forward and forward == backward
