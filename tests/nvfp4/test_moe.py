"""`experts_fp4`, beyond the shared tests."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch

from dropin.paths import taking, watching_launches
from dropin.problem import judge, poisoned_allocations
from dropin.suites.nvfp4.expert_benchmarks import mixture
from dropin.suites.nvfp4.experts import Experts

from .expert_cases import odd

SMALL = Experts(5, 4, 2, 64, 32)
# One for each form of the fast paths.
ON_GPU = [pytest.param(odd(tokens), marks=pytest.mark.gpu, id=f"t{tokens}") for tokens in (1, 20, 80, 200, 700)]


def test_an_expert_worked_by_hand(nvfp4, draw, path):
    """Every weight is 1. The gate gives 64 / 16, which is capped at 3, and up gives 64 / 128."""
    problem = draw(replace(SMALL, activation="relu2", limit=3.0))
    given = problem.arguments
    for name, value in (("up_codes", 0x22), ("down_codes", 0x22), ("up_scales", 0x38), ("down_scales", 0x38)):
        given[name].fill_(value)
    given["x"].fill_(1), given["topk_weights"].fill_(0.25), given["down_alpha"].fill_(2)
    given["up_alpha"].copy_(torch.tensor([1 / 16, 1 / 128]))
    given["topk_ids"][0], given["topk_ids"][1, 0] = 3, -1
    with taking(path):
        [out] = problem.call(nvfp4)
    of_a_route = 0.25 * 2 * 32 * (3**2 * 0.5)
    assert out.unique(dim=1).flatten().tolist() == [count * of_a_route for count in (2, 1, 2, 2, 2)]


@pytest.mark.parametrize("case", [SMALL, *ON_GPU[1:]])
def test_nan_stays_with_its_token_or_its_expert(nvfp4, draw, path, case):
    problem = draw(case)
    given = problem.arguments
    given["x"][2, 7] = torch.nan
    given["up_scales"][1, 0, 0] = 0x7F
    with taking(path), poisoned_allocations():
        [out] = problem.call(nvfp4)
    spoilt = (given["topk_ids"] == 1).any(1)
    spoilt[2] = True
    assert torch.equal(out.isnan(), spoilt[:, None].expand_as(out)) and not spoilt.all()


@pytest.mark.parametrize("case", [SMALL, *ON_GPU])
def test_no_route_is_here(nvfp4, draw, path, case):
    problem = draw(case)
    problem.arguments["topk_ids"] += case.experts
    with taking(path), poisoned_allocations():
        assert not problem.call(nvfp4)[0].any()


def test_no_choices(nvfp4, draw):
    with poisoned_allocations():
        assert not draw(replace(SMALL, k=0)).call(nvfp4)[0].any()


@pytest.mark.parametrize("case", ON_GPU)
def test_a_graph_follows_any_routing(nvfp4, draw, path, case):
    problem = draw(case)
    with taking(path):
        problem.call(nvfp4)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            results = problem.call(nvfp4)
    for routing in ("one", "wild", "skewed"):
        for name in ("topk_ids", "topk_weights"):
            problem.arguments[name].copy_(draw(replace(case, routing=routing)).arguments[name])
        graph.replay()
        judge(nvfp4, problem, results)


@pytest.mark.parametrize("case", ON_GPU[:2])
def test_unaligned_tokens(nvfp4, draw, path, case):
    problem = draw(case)
    x = problem.arguments["x"]
    with taking(path):
        assert torch.equal(problem.call(nvfp4, x=torch.cat([x[:, :3], x], 1)[:, 3:])[0], problem.call(nvfp4)[0])


def test_chunks_share_their_scratch(nvfp4, draw, path, monkeypatch, fresh_plans):
    monkeypatch.setattr(import_module(".moe.layer", nvfp4.__name__), "_SCRATCH_BYTES", 1)
    problem, launched = draw(Experts(130, 1, 1, 32, 32)), []
    with taking(path), watching_launches(launched.append):
        results = problem.call(nvfp4)
    judge(nvfp4, problem, results)
    assert [launch.name for launch in launched].count("sum_routes") == 2


@pytest.mark.parametrize(
    ("name", "value"),
    [
        *(("activation", "gelu"), ("limit", 0.0), ("limit", float("nan")), ("limit", "7")),
        *(("first_expert", -1), ("first_expert", 2**31), ("first_expert", 1.0), ("total_experts", 3)),
    ],
)
def test_a_bad_option_is_named(nvfp4, draw, name, value):
    problem = draw(SMALL)
    with pytest.raises((TypeError, ValueError), match=f"{name} must .* got '?{value}"):
        problem.call(nvfp4, **{name: value})


def test_the_peer_computes_the_same(nvfp4, device):
    with torch.device(device):
        workload = mixture(nvfp4, Experts(5, 3, 2, 128, 64))
    [peer] = workload.peers
    [theirs], [exact] = (
        peer.bind(import_module(peer.module), workload.problem)(),
        workload.problem.call(nvfp4.reference),
    )
    assert (theirs - exact).float().norm() < workload.most_distance * exact.float().norm()
