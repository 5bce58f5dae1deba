"""16-bit activations times NVFP4 weights, with a bias."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided
from .layouts import Matrix, SfLayout
from .operands import (
    HALVES,
    check_depth,
    check_dtype,
    checked_codes,
    checked_factors,
    checked_global_scale,
    checked_scales,
    with_adjacent_columns,
)
from .product import multiply
from .shared.results import Results

_TILED = int(SfLayout.layout_128x4)


def linear_fp4(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    alpha: Tensor | float | None = None,
    bias: Tensor | None = None,
    input_global_scale: Tensor | float | None = None,
) -> Tensor:
    """`alpha * x @ (codes * scales).T + bias`, summed in float32 and rounded once. `x` and `bias` get gradients.

    Args:
        x: bfloat16 or float16 [..., K].
        codes: the weights' codes [N, K / 2].
        scales: their block scales, in the 128x4 layout.
        alpha: the reciprocal of their global scale: one element, or N. None is 1.
        bias: [N], in a 16-bit type or float32.
        input_global_scale: if given, `x` is first quantised with it, and `alpha` must include its reciprocal too.
            The gradient then passes straight through the rounding.

    Returns:
        [..., N] in x's dtype.
    """
    check_dtype("x", x, HALVES)
    if x.dim() == 0:
        raise ValueError("x must have shape [..., K], got []")
    depth, device = x.shape[-1], x.device
    check_depth("x", depth)
    codes = checked_codes("codes", codes, ("N", depth // 2), device)
    columns = codes.shape[0]
    scales = checked_scales("scales", scales, columns, depth, _TILED, device)
    if bias is not None:
        check_dtype("bias", bias, (*HALVES, torch.float32))
        check_strided("bias", bias, (columns,), (bias.dtype,), device)
    if alpha is not None:
        alpha = checked_factors("alpha", alpha, device, columns)
    if input_global_scale is not None:
        input_global_scale = checked_global_scale("input_global_scale", input_global_scale, device)
    if x.dim() == 2:
        return ops.linear.default(x, codes, scales, alpha, bias, input_global_scale)
    out = ops.linear.default(x[None].flatten(0, -2), codes, scales, alpha, bias, input_global_scale)
    return out.view(*x.shape[:-1], columns)


torch.library.define(
    add_op_namespace_prefix("linear"),
    "(Tensor x, Tensor codes, Tensor scales, Tensor? alpha, Tensor? bias, Tensor? input_scale) -> Tensor",
)


@torch.library.register_fake(add_op_namespace_prefix("linear"))
def _allocate_output(x: Tensor, codes: Tensor, *others: Tensor | None) -> Tensor:
    return x.new_empty((x.shape[0], codes.shape[0]))


@torch.library.impl(add_op_namespace_prefix("linear"), "default")
def _linear(
    x: Tensor, codes: Tensor, scales: Tensor, alpha: Tensor | None, bias: Tensor | None, input_scale: Tensor | None
) -> Tensor:
    results = Results(_allocate_output(x, codes), alpha, None if bias is None else bias.contiguous())
    if input_scale is None:
        activations = Matrix(with_adjacent_columns(x))
    else:
        x_codes, x_scales = ops.quantize.default(x, input_scale, False, _TILED)
        activations = Matrix(x_codes, x_scales.view(-1))
    multiply(activations, Matrix(with_adjacent_columns(codes), scales), results)
    return results.out


def _save(ctx: Any, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    _, codes, scales, alpha, _, input_scale = inputs
    ctx.save_for_backward(codes, scales, alpha, input_scale)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    codes, scales, alpha, input_scale = ctx.saved_tensors
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        if input_scale is not None:
            alpha = input_scale if alpha is None else alpha * input_scale
        x_gradient = grad @ ops.dequantize.default(codes, scales, _TILED, alpha, grad.dtype)
    if ctx.needs_input_grad[4]:
        bias_gradient = grad.sum(0, dtype=torch.float32)
    return x_gradient, None, None, None, bias_gradient, None


torch.library.register_autograd(add_op_namespace_prefix("linear"), _differentiate, setup_context=_save)
