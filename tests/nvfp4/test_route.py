"""Eager calls go straight to a plan, and give what the registered ops give."""

from importlib import import_module
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch.overrides import BaseTorchFunctionMode

from dropin.problem import judge
from dropin.suites.nvfp4.cases import Linear, Product

from ..test_parity import assert_same_bits
from .cases import PARITY, TRACED


@pytest.fixture
def untraced(nvfp4, monkeypatch):
    for operation in nvfp4._runtime.operation.OPERATIONS:
        monkeypatch.setattr(operation, "_trace", mock.Mock(side_effect=AssertionError("an eager call was traced")))


@pytest.fixture
def planned(nvfp4, monkeypatch, fresh_plans):
    """Gets each plan that is made."""
    plans, runner = [], nvfp4._runtime.operation.runner
    monkeypatch.setattr(nvfp4._runtime.operation, "runner", lambda plan, call: plans.append(plan) or runner(plan, call))
    return plans


@pytest.fixture
def layer(nvfp4, device):
    torch.manual_seed(0)
    return nvfp4.NVFP4Linear.from_linear(nn.Linear(64, 24, device=device), 600.0)


@pytest.fixture
def x(device):
    return torch.randn(2, 3, 64, device=device).bfloat16()


def test_no_good_call_is_traced(nvfp4, draw, untraced):
    for name, case in PARITY.items():
        assert nvfp4.explain(draw(case).call, nvfp4), name


def test_an_input_that_requires_gradients_is_quantised_directly(nvfp4, x, untraced):
    assert_same_bits(nvfp4.nvfp4_quantize(x.clone().requires_grad_(), 3.0), nvfp4.nvfp4_quantize(x, 3.0))


@pytest.mark.parametrize("name", [name for name in TRACED if "gradients" in name])
def test_both_routes_give_the_same_gradients(nvfp4, draw, name):
    problem = draw(PARITY[name])
    with BaseTorchFunctionMode():
        traced = problem.call(nvfp4)
    assert_same_bits(problem.call(nvfp4), traced)


@pytest.mark.parametrize("case", [Product(3, 16, 64), Linear(3, 16, 64, alpha="number", quantize_input=True)])
def test_numbers_need_one_plan_and_no_step_of_torch(nvfp4, draw, planned, case):
    problem = draw(case)
    for alpha in (0.25, -3.1):
        problem.arguments["alpha"] = alpha
        judge(nvfp4, problem, problem.call(nvfp4))
    [plan] = planned
    assert plan.steps == plan.launches
    with pytest.raises(ValueError, match=r"alpha must be finite in float32, got 1e\+39"):
        problem.call(nvfp4, alpha=1e39)


def test_a_layer_is_one_plan_of_launches(layer, x, planned, untraced):
    out = layer(x.requires_grad_())
    [plan] = planned
    assert plan.steps == plan.launches and out.shape == (2, 3, 24) and out._base is None
    out.sum().backward()
    assert layer.bias.grad.tolist() == [6] * 24 and x.grad.shape == x.shape


def test_a_layer_on_the_meta_device(nvfp4, x):
    out = nvfp4.NVFP4Linear(64, 24, device="meta")(x.to("meta"))
    assert out.shape == (2, 3, 24) and out.is_meta and out.requires_grad


class Negated(nn.Module):
    def forward(self, bias):
        return -bias


def test_a_layer_follows_tensors_that_are_replaced(layer, x, compile_whole):
    with torch.no_grad():
        negated = torch.func.functional_call(layer, {"bias": -layer.bias}, x)
        assert not torch.equal(negated, layer(x))
        no_codes = torch.func.functional_call(layer, {"codes": torch.zeros_like(layer.codes)}, x)
        assert torch.equal(no_codes, layer.bias.bfloat16().expand(2, 3, 24))

        parametrize.register_parametrization(layer, "bias", Negated())
        assert torch.equal(layer(x), negated) and torch.equal(compile_whole(layer)(x), negated)

        parametrize.remove_parametrizations(layer, "bias")
        pruned = prune.l1_unstructured(layer, "bias", 1.0)(x)
        layer.bias_orig.zero_()
        assert torch.equal(pruned, prune.remove(layer, "bias")(x))


def test_changing_the_weights_before_the_backward_pass_is_noticed(layer, x):
    out = layer(x.requires_grad_())
    layer.alpha_bits.zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@pytest.mark.parametrize(("rows", "row_bytes"), [(99992, 120832), (1 << 20, 1000), (129, 1 << 22), (5000, 53687)])
def test_no_chunk_takes_a_remainder_beyond_its_bound(nvfp4, rows, row_bytes):
    chunks = import_module(".product.scratch", nvfp4.__name__).chunks_within(rows, row_bytes, 1 << 28)
    parts = [range(rows)[chunk] for chunk in chunks]
    assert [part.start for part in parts] + [rows] == [0] + [part.stop for part in parts]
    assert all(part.start % 128 == 0 and 0 < len(part) <= len(parts[0]) for part in parts)
    assert len(parts[0]) <= max((1 << 28) // row_bytes, 128)


def test_chunks_share_their_scratch(nvfp4, draw, monkeypatch, fresh_plans):
    monkeypatch.setattr(nvfp4.product.op, "DECODED_ACTIVATION_BYTES", 40_000)
    monkeypatch.setattr(import_module(".product.portable.plan", nvfp4.__name__), "DECODED_WEIGHT_BYTES", 40_000)
    problem = draw(Product(2048, 2048, 64))
    with nvfp4._runtime.rehearsal.rehearsing() as plans:
        problem.call(nvfp4)
    [plan] = plans
    # Each side's longest chunk has 512 rows. Hopper pads them to 256 columns.
    scratch = [each.buffer.nbytes for each in plan.allocated if each is not plan.results]
    assert len(plan.launches) >= 14 and sum(scratch) <= 512 * 256 * 2
