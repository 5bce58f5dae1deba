"""The gradients of the tokens and of the routes' weights, so that adapters can be trained around the experts.

Like the dense layer's, they are cuBLAS's products of decoded weights: here one expert at a time, in float32.
"""

import math
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from .._ops import ops
from ..layouts import SfLayout


def _decoded(stack: tuple[Tensor, ...], expert: int) -> Tensor:
    codes, scales, alpha = (tensor[expert] for tensor in stack)
    factors = alpha.view(torch.float32).repeat(len(codes) // len(alpha))
    return ops.dequantize.default(codes, scales.flatten(), factors, int(SfLayout.layout_128x4), torch.float32)


def _value_and_slope(x: Tensor, activation: str) -> tuple[Tensor, Tensor]:
    if activation == "relu2":
        return x.relu().square(), 2 * x.relu()
    if activation == "silu":
        return silu(x), torch.ops.aten.silu_backward(torch.ones_like(x), x)
    return gelu(x, approximate="tanh"), torch.ops.aten.gelu_backward(torch.ones_like(x), x, approximate="tanh")


def _inner_and_slopes(both: Tensor, activation: str, bound: float) -> tuple[Tensor, Tensor]:
    """`both` and the slopes are [rows, I, 2] with a gate, and otherwise [rows, I, 1]."""
    up, passes = both[..., -1].clamp(-bound, bound), both[..., -1].abs() <= bound
    if both.shape[2] == 1:
        inner, slope = _value_and_slope(up, activation)
        return inner, (slope * passes)[..., None]
    gated, slope = _value_and_slope(both[..., 0].clamp(max=bound), activation)
    return gated * up, torch.stack([slope * up * (both[..., 0] <= bound), gated * passes], 2)


def differentiate(
    grad: Tensor,
    x: Tensor,
    ids: Tensor,
    mix: Tensor,
    weights: list[Tensor],
    activation: str,
    limit: float | None,
    first_expert: int,
) -> tuple[Tensor, Tensor]:
    """It waits for the device once, to learn how many routes each expert has."""
    up, down, k = tuple(weights[:3]), tuple(weights[3:]), ids.shape[1]
    experts, routes = ids.flatten().sort(stable=True)
    numbers = torch.arange(first_expert, first_expert + len(up[0]) + 1, dtype=ids.dtype, device=ids.device)
    bounds = torch.searchsorted(experts, numbers).tolist()
    # A row for each route, so that no sum needs atomics.
    of_routes = x.new_zeros(ids.numel(), x.shape[1], dtype=torch.float32)
    of_mix, factors = mix.new_zeros(ids.numel()), mix.flatten().float()
    for expert, (start, end) in enumerate(pairwise(bounds)):
        if start < end:
            own, first, second = routes[start:end], _decoded(up, expert), _decoded(down, expert)
            both = (x[own // k].float() @ first.T).view(len(own), second.shape[1], up[2].shape[1])
            inner, slopes = _inner_and_slopes(both, activation, math.inf if limit is None else limit)
            of_inner = grad[own // k].float() @ second
            of_mix[own] = (of_inner * inner).sum(1).to(mix.dtype)
            of_routes[own] = ((of_inner * factors[own, None])[..., None] * slopes).flatten(1) @ first
    return of_routes.view(*ids.shape, x.shape[1]).sum(1).to(x.dtype), of_mix.view(ids.shape)
