"""Hooks on saved tensors, checkpointing, and batched calls."""

from contextlib import nullcontext

import pytest
import torch
from torch import nn
from torch.autograd.graph import saved_tensors_hooks
from torch.overrides import BaseTorchFunctionMode

from ..test_parity import assert_same_bits


@pytest.fixture
def layer(nvfp4, device):
    torch.manual_seed(0)
    return nvfp4.NVFP4Linear.from_linear(nn.Linear(128, 24, device=device), 600.0)


@pytest.fixture
def x(device):
    return torch.randn(2, 128, device=device).bfloat16().requires_grad_()


@pytest.fixture(params=["layer", "layer with transposed scales", "function"])
def product(request, nvfp4, layer):
    if request.param != "layer":
        layer.scales = layer.scales.T
    if request.param == "function":
        return lambda x: nvfp4.linear_fp4(x, layer.codes, layer.scales, 0.5, layer.bias)
    return layer


def test_saved_tensors_may_come_back_contiguous(product, x):
    with saved_tensors_hooks(lambda tensor: tensor.contiguous(), lambda tensor: tensor):
        out = product(x)
    assert torch.equal(*torch.autograd.grad(out.sum(), x), *torch.autograd.grad(product(x).sum(), x))


def test_both_routes_save_the_same(product, x):
    """Checkpointing requires it of a call and its recomputation."""

    def saved(route):
        tensors = []
        with route, saved_tensors_hooks(tensors.append, lambda _: None):
            product(x)
        return [(tensor.shape, tensor.dtype, tensor.device) for tensor in tensors]

    eager = saved(nullcontext())
    assert len(eager) >= 3 and eager == saved(BaseTorchFunctionMode())


def test_a_float64_alpha_from_inference_mode(nvfp4, layer, x):
    with torch.inference_mode():
        alpha = torch.full((1,), 0.5, dtype=torch.float64, device=x.device)
    outs = [nvfp4.linear_fp4(x, layer.codes, layer.scales, each) for each in (alpha, 0.5)]
    assert_same_bits(*(torch.autograd.grad(out.sum(), x) for out in outs))


def test_batched_gradients(layer, x):
    out = layer(x)
    grads = torch.randint(-4, 5, (3, *out.shape), device=x.device).bfloat16()
    of_x, of_bias = torch.autograd.grad(out, (x, layer.bias), grads, retain_graph=True, is_grads_batched=True)
    assert torch.equal(of_bias, grads.float().sum(1))
    singly = torch.stack([torch.autograd.grad(out, x, grad, retain_graph=True)[0] for grad in grads])
    assert (of_x - singly).float().norm() < 2**-7 * singly.float().norm()


@pytest.mark.parametrize("per_token", [False, True])
def test_the_quantiser_under_vmap(nvfp4, device, per_token):
    def quantize(a):
        # Linear scales have no padding.
        return nvfp4.nvfp4_quantize(a, 3.0, nvfp4.SfLayout.layout_linear, per_token_activation=per_token)

    batch = torch.randn(2, 4, 32, device=device).bfloat16()
    singly = zip(*map(quantize, batch), strict=True)
    assert_same_bits(torch.vmap(quantize)(batch), tuple(map(torch.stack, singly)))
