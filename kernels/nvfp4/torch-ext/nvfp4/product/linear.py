"""`linear_fp4` and `NVFP4Linear`: floating-point activations, a bias, and gradients."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan, check_strided
from ..layouts import Matrix, SfLayout
from ..operands import (
    HALVES,
    as_rows,
    check_depth,
    check_dtype,
    checked_codes,
    checked_factors,
    checked_global_scale,
    checked_scales,
    factor_tensor,
    with_adjacent_columns,
)
from ..quantization.op import Quantize, quantize
from .op import TENSOR_CORES, multiply
from .results import Results

_DTYPES = (*HALVES, torch.float32)
_TILED = int(SfLayout.layout_128x4)


class Linear(NamedTuple):
    x: AnyTensor
    codes: AnyTensor
    scales: AnyTensor
    alpha: Any
    bias: AnyTensor | None
    input_scale: Any
    holds_bits: bool  # `alpha` and `input_scale` are float32 kept as int32, as in a layer


class _Weights(NamedTuple):
    codes: AnyTensor
    scales: AnyTensor
    alpha: Any
    input_scale: Any


def _from_bits(name: str, bits: AnyTensor | None) -> AnyTensor | None:
    if bits is None:
        return None
    check_dtype(name, bits, (torch.int32,))
    return bits.view(torch.float32)


def _checked_weights(given: _Weights, holds_bits: bool, depth: int, device: torch.device) -> _Weights:
    codes, scales, alpha, input_scale = given
    codes = checked_codes("codes", codes, ("N", depth // 2), device)
    scales = checked_scales("scales", scales, codes.shape[0], depth, _TILED, device)
    if holds_bits:
        alpha, input_scale = _from_bits("alpha_bits", alpha), _from_bits("input_global_scale_bits", input_scale)
    if alpha is not None:
        alpha = checked_factors("alpha", alpha, device, codes.shape[0])
    if input_scale is not None:
        input_scale = checked_global_scale("input_global_scale", input_scale, device)
    return _Weights(codes, scales, alpha, input_scale)


def _checked(call: Linear) -> _Weights:
    x, bias = call.x, call.bias
    check_dtype("x", x, _DTYPES)
    if x.ndim == 0:
        raise ValueError("x must have shape [..., K], got []")
    check_depth("x", x.shape[-1])
    given = _Weights(call.codes, call.scales, call.alpha, call.input_scale)
    weights = _checked_weights(given, call.holds_bits, x.shape[-1], x.device)
    if bias is not None:
        check_dtype("bias", bias, _DTYPES)
        check_strided("bias", bias, (weights.codes.shape[0],), (bias.dtype,), x.device)
    return weights


def _output(x: AnyTensor, codes: AnyTensor) -> AnyTensor:
    return x.new_empty((*x.shape[:-1], codes.shape[0]))


def _plan(plan: Plan, call: Linear) -> Operand:
    codes, scales, alpha, input_scale = _checked(call)
    x, out = as_rows(call.x), _output(call.x, codes)
    activations = Matrix(x)
    if input_scale is not None:
        x_codes, x_scales = quantize(plan, Quantize(x, input_scale, _TILED))
        activations = Matrix(x_codes, x_scales.view(-1))
    bias = None if call.bias is None else call.bias.contiguous()
    multiply(plan, activations, Matrix(with_adjacent_columns(codes), scales), Results(as_rows(out), alpha, bias))
    return out


def _is_a_layers_own(call: Linear) -> bool:
    """Such weights mean the same whatever strides a hook on saved tensors gives them, so they need no conversion."""
    return call.holds_bits and call.scales.is_contiguous()


def _op_weights(call: Linear, checked: _Weights) -> tuple[Any, ...]:
    """The op's last arguments. Both routes save these, as checkpointing may recompute a call by the other route."""
    if _is_a_layers_own(call):
        return call.codes, call.scales, call.alpha, call.input_scale, True
    codes, scales, alpha, input_scale = checked
    return codes, scales, factor_tensor(alpha, codes.device), factor_tensor(input_scale, codes.device), False


def _trace(call: Linear) -> Tensor:
    return ops.linear.default(call.x, call.bias, *_op_weights(call, _checked(call)))


def _save(ctx: Any, codes: Tensor, scales: Tensor, alpha: Any, input_scale: Any, holds_bits: bool) -> None:
    ctx.holds_bits = holds_bits
    ctx.save_for_backward(codes, scales, alpha, input_scale)


@once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    """Of `x` and `bias`, which are the first two inputs on either route."""
    x_gradient = bias_gradient = None
    if ctx.needs_input_grad[0]:
        saved = _Weights(*ctx.saved_tensors)
        depth = 2 * saved.codes.shape[1]
        codes, scales, alpha, input_scale = _checked_weights(saved, ctx.holds_bits, depth, grad.device)
        if input_scale is not None:
            alpha = input_scale if alpha is None else alpha * input_scale
        x_gradient = grad @ ops.dequantize.default(codes, scales, alpha, _TILED, grad.dtype)
    if ctx.needs_input_grad[1]:
        bias_gradient = grad.reshape(math.prod(grad.shape[:-1]), grad.shape[-1]).sum(0, dtype=torch.float32)
    return x_gradient, bias_gradient, *[None] * (len(ctx.needs_input_grad) - 2)


class _EagerLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, bias: Tensor | None, call: Linear) -> Tensor:
        out = LINEAR.run(call, is_eager=True)
        if ctx.needs_input_grad[0]:
            if _is_a_layers_own(call):  # the run has passed them, and checking again would double the call's time
                _save(ctx, call.codes, call.scales, call.alpha, call.input_scale, True)
            else:
                _save(ctx, *_op_weights(call, _checked(call)))
        return out

    backward = staticmethod(_gradients)  # type: ignore[assignment]


# `Function.apply` would first look for functorch's transforms, which never come this way.
_apply = super(torch.autograd.Function, _EagerLinear).apply  # type: ignore[attr-defined]

LINEAR: Operation = Operation(
    Linear,
    _plan,
    _trace,
    differentiate=lambda call: _apply(call.x, call.bias, call),
    growing=("x", "alpha", "input_scale"),
    settings=(TENSOR_CORES,),
)

torch.library.define(
    add_op_namespace_prefix("linear"),
    "(Tensor x, Tensor? bias, Tensor codes, Tensor scales, Tensor? alpha, Tensor? input_scale, bool bits) -> Tensor",
)


@torch.library.register_fake(add_op_namespace_prefix("linear"))
def _fake_linear(x: Tensor, bias: Tensor | None, codes: Tensor, *others: Any) -> Tensor:
    return _output(x, codes)


@torch.library.impl(add_op_namespace_prefix("linear"), "default")
def _linear(
    x: Tensor, bias: Tensor | None, codes: Tensor, scales: Tensor, alpha: Any, input_scale: Any, holds_bits: bool
) -> Tensor:
    return LINEAR.run(Linear(x, codes, scales, alpha, bias, input_scale, holds_bits))


def _save_inputs(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    if ctx.needs_input_grad[0]:
        _save(ctx, *inputs[2:])


torch.library.register_autograd(add_op_namespace_prefix("linear"), _gradients, setup_context=_save_inputs)
