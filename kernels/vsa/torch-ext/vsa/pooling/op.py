"""Pooling's checks, registered ops and gradient, and its steps for other operations' plans."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import ANY_FLOAT, AnyTensor, Operand, Operation, Paths, Plan, check_integer, check_strided
from ..operands import FLOATS, checked_sizes, count_blocks
from ..rows import with_contiguous_rows

_PATHS = Paths(__package__, "portable")


class Pooling(NamedTuple):
    x: AnyTensor  # or, in the backward pass, the means' gradient
    sizes: AnyTensor
    block: int


class Average(NamedTuple):
    x: Operand
    sizes: Operand
    block: int
    result: Operand  # contiguous


class Spread(Average):
    """The gradient of that."""


def average(plan: Plan, x: Operand, sizes: Operand, block: int, means: Operand) -> None:
    _PATHS.build(plan, Average(with_contiguous_rows(x), sizes, block, means))


def _checked(call: Pooling) -> Pooling:
    x, sizes, block = call
    check_strided("x", x, ("batch", "heads", "length", "d"), FLOATS, lacking=ANY_FLOAT)
    check_integer("block_elements", block, 1)
    return Pooling(
        x, checked_sizes("variable_block_sizes", sizes, count_blocks("x", x.shape[2], block), x.device), block
    )


torch.library.define(add_op_namespace_prefix("block_mean"), "(Tensor x, Tensor sizes, int block) -> Tensor")
torch.library.define(add_op_namespace_prefix("block_mean_backward"), "(Tensor grad, Tensor sizes, int block) -> Tensor")


@torch.library.register_fake(add_op_namespace_prefix("block_mean"))
def _new_means(x: AnyTensor, sizes: AnyTensor, block: int) -> AnyTensor:
    return x.new_empty((*x.shape[:2], sizes.shape[0], x.shape[3]))


@torch.library.register_fake(add_op_namespace_prefix("block_mean_backward"))
def _new_gradient(grad: AnyTensor, sizes: AnyTensor, block: int) -> AnyTensor:
    return grad.new_empty((*grad.shape[:2], grad.shape[2] * block, grad.shape[3]))


def _plan_training(plan: Plan, call: Pooling) -> tuple[Operand, Operand]:
    """The means, and the sizes as the kernels read them, which the backward pass keeps."""
    x, sizes, block = _checked(call)
    means = _new_means(x, sizes, block)
    average(plan, x, sizes, int(block), means)
    return means, sizes


def _trace_training(call: Pooling) -> tuple[Tensor, Tensor]:
    call = _checked(call)
    return ops.block_mean.default(*call), call.sizes


def _plan_gradient(plan: Plan, call: Pooling) -> Operand:
    grad, sizes, block = call.x, call.sizes.to(call.x.device, torch.int32).contiguous(), int(call.block)
    gradient = _new_gradient(grad, sizes, block)
    _PATHS.build(plan, Spread(with_contiguous_rows(grad), sizes, block, gradient))
    return gradient


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    _, sizes, ctx.block = inputs
    ctx.save_for_backward(sizes)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    [sizes] = ctx.saved_tensors
    return _GRADIENT(Pooling(grad, sizes, ctx.block)), None, None


class BlockMean(torch.autograd.Function):
    """For eager calls, which it costs less than the registered op does."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, sizes: Tensor, block: int) -> Tensor:
        means, sizes = _TRAINING(Pooling(x, sizes, block))
        _save(ctx, (x, sizes, block), means)
        return means

    backward: Any = staticmethod(_differentiate)


MEAN = Operation(
    Pooling,
    lambda plan, call: _plan_training(plan, call)[0],
    lambda call: ops.block_mean.default(*_checked(call)),
    differentiate=lambda call: BlockMean.apply(*call),
)
_TRAINING = Operation(Pooling, _plan_training, _trace_training)
_GRADIENT = Operation(Pooling, _plan_gradient, lambda call: ops.block_mean_backward.default(*call))

torch.library.impl(add_op_namespace_prefix("block_mean"), "default", lambda *call: MEAN.run(Pooling(*call)))
torch.library.impl(
    add_op_namespace_prefix("block_mean_backward"), "default", lambda *call: _GRADIENT.run(Pooling(*call))
)
torch.library.register_autograd(add_op_namespace_prefix("block_mean"), _differentiate, setup_context=_save)
