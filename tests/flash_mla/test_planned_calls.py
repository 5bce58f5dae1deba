"""A plan serves many calls. Each must still get its own answer, or its own error before any launch."""

from dataclasses import replace
from importlib import import_module
from unittest import mock

import pytest
import torch

from dropin.paths import taking, watching_launches
from dropin.problem import judge, make_problem, poisoned_allocations
from dropin.suites.flash_mla.caches import Append, Dequantize, Quantize
from dropin.suites.flash_mla.cases import Decode, Prefill, Scope
from dropin.suites.flash_mla.dense import Dense

from ..harness.targets import TARGETS

SPARSE = Decode(2, 1, 4, 512, Scope(8, 4, tokens=32), Scope(6, 2, tokens=32))
DENSE = Dense([5, 9], heads=4, page_size=4)

LOOPS = {
    "dense-pages": lambda n: Dense([n], heads=2, page_size=1, scale=10 / n),
    "dense-page-size": lambda n: Dense([n - 1], s_q=2, heads=4, kv_heads=2, page_size=n),
    "sparse": lambda n: Decode(1, 1, 2, 512, Scope(n, n, tokens=n), Scope(n - 250, 1, tokens=n), scale=10 / n),
    "prefill": lambda n: Prefill(n - 255, 2, 576, n, s_kv=n, lengths="ragged", scale=n / 512),
    "append": lambda n: Append(n - 255, 512, page_size=n),
    "quantize": lambda n: Quantize(n - 255, n - 254, 512),
    "dequantize": lambda n: Dequantize(n - 255, n - 254, 576),
}


@pytest.mark.parametrize("name", LOOPS)
def test_a_growing_call_is_right_and_never_takes_the_registered_op(mla, device, path, monkeypatch, fresh_plans, name):
    problems = [make_problem(name, LOOPS[name](n), mla, device) for n in (257, 258, 259)]
    fresh_plans()
    for operation in mla._runtime.operation.OPERATIONS:
        monkeypatch.setattr(operation, "_trace", mock.Mock(side_effect=AssertionError("took the registered op")))
    planned = mock.Mock(wraps=mla._runtime.operation.runner)
    monkeypatch.setattr(mla._runtime.operation, "runner", planned)
    for problem in problems:
        with taking(path), poisoned_allocations():
            results = problem.call(mla)
        judge(mla, problem, results)
    assert planned.call_count < len(problems)


@pytest.mark.parametrize(
    ("first", "second", "field"),
    [
        (DENSE, replace(DENSE, lengths=[5]), "b"),
        (DENSE, replace(DENSE, s_q=2), "s_q"),
        (DENSE, replace(DENSE, heads=2), "h_q"),
        (DENSE, replace(DENSE, page_size=8), "page_block_size"),
        (DENSE, replace(DENSE, kv_heads=2), "h_k"),
        (DENSE, replace(DENSE, causal=False), "causal"),
        (SPARSE, replace(SPARSE, cache_dtype=torch.bfloat16), "is_fp8_kvcache"),
        (SPARSE, replace(SPARSE, main=Scope(9, 4, tokens=32)), "topk"),
        (SPARSE, replace(SPARSE, extra=None), "extra_page_block_size"),
        (SPARSE, replace(SPARSE, extra=Scope(7, 2, tokens=32)), "extra_topk"),
    ],
)
def test_other_shapes_are_refused_on_used_metadata_though_they_have_a_plan(mla, device, first, second, field):
    used, other = (make_problem("reuse", case, mla, device) for case in (first, second))
    used.call(mla)
    other.call(mla)
    launches = []
    with (
        watching_launches(launches.append),
        pytest.raises(ValueError, match=f"first used with {field}=.* got {field}="),
    ):
        other.call(mla, tile_scheduler_metadata=used.arguments["tile_scheduler_metadata"])
    assert not launches


def test_fresh_metadata_has_a_config_of_its_own(mla, device):
    problem = make_problem("reuse", DENSE, mla, device)
    edited, other = mla.get_mla_metadata()[0], mla.get_mla_metadata()[0]
    problem.call(mla, tile_scheduler_metadata=edited)
    edited.config.b = 7
    problem.call(mla, tile_scheduler_metadata=other)
    assert other.config.b == 2 and other.num_splits.device.type == device
    with pytest.raises(ValueError, match="first used with b=7, got b=2"):
        problem.call(mla, tile_scheduler_metadata=edited)


@pytest.mark.parametrize(
    ("case", "name"),
    [
        (replace(DENSE, strides="unaligned"), "q"),
        (replace(SPARSE, main=Scope(8, misalignment=8)), "k_cache"),
        (replace(SPARSE, extra=Scope(8, misalignment=8)), "extra_k_cache"),
    ],
)
def test_explain_names_the_tensor_that_hopper_cannot_read(mla, device, monkeypatch, fresh_plans, case, name):
    problem = make_problem("explain", case, mla, device)
    monkeypatch.setattr(mla._runtime.device, "describe_device", lambda _: mla._runtime.Device(*TARGETS["sm_90"]))
    with taking("hopper"):
        [choice] = mla.explain(problem.call, mla)
    assert choice.path == "portable" and choice.declined["hopper"].startswith(f"{name}'s address")


def test_shifting_an_item_counts_slots_and_phases(mla, monkeypatch):
    """The Hopper kernel's own arithmetic, on Python's integers. A wrong phase would hang a GPU."""
    protocol = import_module(f"{mla.__name__}.latent.hopper.protocol")
    monkeypatch.setattr(protocol, "SLOTS", protocol.SLOTS.value)
    monkeypatch.setattr(protocol.gl, "where", lambda condition, yes, no: yes if condition else no)

    def item(number):
        return protocol.Item(number % protocol.SLOTS, number // protocol.SLOTS % 2)

    for number in range(6):
        for by in range(-3, 4):
            assert protocol.shifted.fn(item(number), by) == item(number + by)
