"""`k_scale` and `v_scale` as tensors, which is how checkpoints hold them."""

import pytest
import torch

from dropin.paths import taking
from dropin.problem import judge

from . import cases
from .test_plans import ROUTES, small


def with_scales(problem, make):
    """Give the problem `make(value)` for each scale, and its reference the numbers. Returns the two tensors."""
    key_name = "k_scale" if "k_scale" in problem.arguments else "sm_scale_withk"
    problem.reference_arguments = {key_name: 0.125 if key_name != "k_scale" else 2.0, "v_scale": 0.25}
    scales = {name: make(value) for name, value in problem.reference_arguments.items()}
    problem.arguments |= scales
    return scales.values()


def double_scales(problem, scales):
    problem.reference_arguments = {name: 2 * value for name, value in problem.reference_arguments.items()}
    for scale in scales:
        scale.data.mul_(2)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.no_grad])
@pytest.mark.slow
def test_parameters_are_read_at_each_call(lean, draw, device, path, no_tracing, route, grad_mode):
    problem = draw(small(route))
    scales = with_scales(problem, lambda x: torch.nn.Parameter(torch.tensor(x, device=device)))
    for _ in range(2):
        with taking(path), grad_mode():
            results = problem.call(lean)
        assert not any(result.requires_grad for result in results)
        judge(lean, problem, results)
        double_scales(problem, scales)


@pytest.mark.parametrize("dtype", [cases.FP16, cases.BF16, torch.float64, cases.E4M3, torch.float8_e8m0fnu], ids=str)
def test_any_float_dtype_at_any_address(lean, draw, device, dtype):
    problem = draw(small("simple"))
    with_scales(problem, lambda x: torch.tensor([[torch.nan], [x]]).to(dtype).to(device)[1:])
    judge(lean, problem, problem.call(lean))


@pytest.mark.parametrize("route", ["normal", "simple"])
@pytest.mark.slow
def test_a_compiled_call_follows_new_values(lean, draw, device, compile_whole, route):
    problem = draw(small(route))
    devices = iter((device, "cpu"))
    scales = with_scales(problem, lambda x: torch.nn.Parameter(torch.tensor(x, device=next(devices))))
    compiled = compile_whole(getattr(lean, problem.function))
    for stance in ("default", "fail_on_recompile"):
        with torch.compiler.set_stance(stance):
            judge(lean, problem, problem.call_function(compiled))
        double_scales(problem, scales)


@pytest.mark.gpu
@pytest.mark.parametrize("place", ["cuda", "cpu", "pinned"])
def test_no_synchronisation(lean, draw, path, place):
    problem = draw(small("lean"))
    with_scales(problem, lambda x: torch.tensor(x).pin_memory() if place == "pinned" else torch.tensor(x, device=place))
    with taking(path):
        problem.call(lean)
        torch.cuda.set_sync_debug_mode("error")
        try:
            results = problem.call(lean)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    judge(lean, problem, results)


@pytest.mark.gpu
@pytest.mark.parametrize("is_pinned", [True, False], ids=["pinned-is-followed", "pageable-is-captured"])
def test_a_graph_with_scales_on_the_cpu(lean, draw, path, is_pinned):
    problem = draw(small("simple"))
    scales = with_scales(problem, lambda x: torch.tensor(x).pin_memory() if is_pinned else torch.tensor(x))
    captured, graph = problem.reference_arguments, torch.cuda.CUDAGraph()
    with taking(path):
        problem.call(lean)
        with torch.cuda.graph(graph):
            results = problem.call(lean)
    double_scales(problem, scales)
    graph.replay()
    if not is_pinned:
        problem.reference_arguments = captured
    judge(lean, problem, results)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "value"), [("k_scale", torch.nan), ("v_scale", torch.inf)])
def test_a_scale_on_the_cpu_must_be_finite(lean, draw, name, value):
    problem = draw(small("simple"))
    with pytest.raises(ValueError, match=f"{name} must be finite, got {value}"):
        problem.call(lean, **{name: torch.tensor(value, device="cpu")})
