"""What a call plans, and that one plan stays right for other sizes."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dropin.problem import judge
from dropin.suites.lean_attention.cases import Attention, Merge

from . import cases

ROUTES = ["lean", "split", "grouped", "normal", "simple", "invariant"]


def small(route, lengths=(5, 0), **options):
    return Attention(route, lengths, **{"heads": 2, "kv_heads": 1, "programs": 2, "splits": 2} | options)


def plan_of(lean, problem, **overrides):
    with lean._runtime.rehearsal.rehearsing() as plans:
        problem.call(lean, **overrides)
    [plan] = plans
    return plan


class Passing(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("name", [name for name in cases.PARITY if name.endswith(("options", "mla", "bf16", "merge"))])
def test_an_eager_call_is_launches_alone(lean, draw, no_tracing, name):
    plan = plan_of(lean, draw(cases.PARITY[name]))
    assert plan.steps == plan.launches and len(plan.steps) == (1 if name == "merge" else 2)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.slow
def test_the_registered_op_gives_the_same_bits(lean, draw, route):
    problem = draw(small(route, kv_heads=2, kv_dtype=cases.E4M3, has_mla=route in ("lean", "split", "grouped")))
    with Passing():
        through_op = problem.call(lean)
    assert all(map(torch.equal, through_op, problem.call(lean)))


@pytest.mark.parametrize("route", ["lean", "split", "simple", "invariant"])
@pytest.mark.slow
def test_a_plan_is_right_for_a_longer_cache_and_other_scales(lean, draw, fresh_plans, monkeypatch, path, route):
    monkeypatch.setenv("DROPIN_BACKEND", "portable" if path == "portable" else "auto")
    first, second = (draw(small(route, lengths, kv_heads=2, layout="by-head")) for lengths in ((5, 2), (9, 40)))
    second.arguments |= {"sm_scale": 0.05, "k_scale": 2.5, "v_scale": -3.0}
    judge(lean, first, first.call(lean))
    monkeypatch.setattr(lean._runtime.operation, "Plan", lambda: pytest.fail("planned again"))
    judge(lean, second, second.call(lean))


def test_a_merges_plan_is_right_for_more_states(lean, draw, fresh_plans):
    for case in (Merge(2, 2, 4, 13), Merge(3, 5, 4, 13)):
        problem = draw(case)
        judge(lean, problem, problem.call(lean))


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (small("lean"), None),
        (small("split"), "this call is split-K"),
        (small("invariant"), None),
        (small("split", has_mla=True, **cases.MLA), None),
        (small("lean", dtype=cases.FP32), "q is float32"),
        (small("simple", value_size=256), "128 and 256 channels"),
        (small("lean", bias_reach=3), "score_mod"),
        (small("lean", kv_dtype=cases.E4M3FNUZ), "float8_e4m3fnuz"),
        (small("lean", kv_heads=2, layout="unaligned"), None),
        (small("lean", has_mla=True, **cases.MLA | {"layout": "unaligned"}), "multiples of 16 bytes"),
    ],
)
def test_explain_says_why_hopper_declines(lean, draw, monkeypatch, case, reason):
    monkeypatch.setattr(lean._runtime.paths, "unavailable", lambda path, _: None if path == "hopper" else "not here")
    [choice] = lean.explain(draw(case).call, lean)
    assert (choice.operation, choice.path) == ("decode", "portable" if reason else "hopper")
    assert reason is None or reason in choice.declined["hopper"]
