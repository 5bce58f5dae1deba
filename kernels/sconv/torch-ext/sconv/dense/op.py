"""The routes of the calls on dense batches, and the convolution's gradients."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operation, Paths, Plan
from ..writing import writing_operation
from .calls import Convolve, Differentiate, Step, checked_convolve, checked_step, empty_gradients, empty_like

_PATHS = Paths(__package__, "portable")

STEP = writing_operation(
    "step",
    "Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, str? activation, Tensor? seen, Tensor? slots, "
    "Tensor(b!) y",
    Step,
    _PATHS,
    checked_step,
    growing=("x", "state", "seen", "slots", "y"),
    results=lambda call: call.y,
)


def _plan_convolve(plan: Plan, call: Convolve) -> AnyTensor:
    call = checked_convolve(call)
    if call.y is None:
        call = call._replace(y=empty_like(call.x))
    _PATHS.build(plan, call)
    return call.y


def _plan_differentiate(plan: Plan, call: Differentiate) -> list[AnyTensor]:
    if call.x_grad is None:
        call = Differentiate(*call[:-3], *empty_gradients(call.x, call.weight, call.history))
    _PATHS.build(plan, call)
    return [gradient for gradient in call[-3:] if gradient is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: object = None) -> None:
    *operands, activation, dilation = inputs
    ctx.activation, ctx.dilation = activation, int(dilation)
    ctx.save_for_backward(*operands)


@once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, labels, history = ctx.saved_tensors
    call = Differentiate(x, weight, bias, labels, history, ctx.activation, ctx.dilation, grad)
    x_grad, sums, *rest = _DIFFERENTIATE(call)
    weight_grad, bias_grad = sums[:-1].T.to(weight.dtype), None if bias is None else sums[-1].to(bias.dtype)
    return x_grad, weight_grad, bias_grad, None, None if history is None else rest[0], None, None


class _Convolution(torch.autograd.Function):
    """For eager training, which so skips the dispatcher and the checks."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        y = CONVOLVE(Convolve(*inputs))
        _save(ctx, inputs)
        return y

    backward = staticmethod(_gradients)  # type: ignore[assignment]


CONVOLVE = Operation(
    Convolve,
    _plan_convolve,
    lambda call: ops.convolve_dense.default(*checked_convolve(call)[:-1]),
    differentiate=lambda call: _Convolution.apply(*call[:-1]),
    growing=("x", "labels", "history", "y"),
)
_DIFFERENTIATE = Operation(
    Differentiate,
    _plan_differentiate,
    lambda call: ops.differentiate_dense.default(*call[:-3]),
    growing=("x", "labels", "history", "grad", "x_grad", "history_grad"),
)

_INPUTS = "Tensor x, Tensor weight, Tensor? bias, Tensor? labels, Tensor? history, str? activation, int dilation"

torch.library.define(add_op_namespace_prefix("convolve_dense"), f"({_INPUTS}) -> Tensor")
torch.library.register_fake(add_op_namespace_prefix("convolve_dense"), lambda x, *_: empty_like(x))
torch.library.register_autograd(add_op_namespace_prefix("convolve_dense"), _gradients, setup_context=_save)


@torch.library.impl(add_op_namespace_prefix("convolve_dense"), "default")
def _convolve(x: Tensor, *rest: Any) -> Tensor:
    # Allocated as the fake is, since torch has its own rules for the strides of odd layouts.
    return CONVOLVE.run(Convolve._make((x, *rest, empty_like(x))))


# Batched gradients cannot pass through an op that returns a list. So without a history, its gradient is empty.
torch.library.define(
    add_op_namespace_prefix("differentiate_dense"), f"({_INPUTS}, Tensor grad) -> (Tensor, Tensor, Tensor)"
)


@torch.library.register_fake(add_op_namespace_prefix("differentiate_dense"))
def _new_gradients(x: Tensor, weight: Tensor, bias: Any, labels: Any, history: Any, *_: object) -> tuple[Tensor, ...]:
    gradients = empty_gradients(x, weight, history)
    return (*gradients, x.new_empty(0)) if history is None else tuple(gradients)


@torch.library.impl(add_op_namespace_prefix("differentiate_dense"), "default")
def _differentiate(*inputs: Any) -> tuple[Tensor, ...]:
    gradients = _new_gradients(*inputs)
    call = Differentiate(*inputs, *gradients)
    _DIFFERENTIATE.run(call._replace(history_grad=None) if call.history is None else call)
    return gradients
