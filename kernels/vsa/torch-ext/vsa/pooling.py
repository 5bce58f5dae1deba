"""The mean of each block, and its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import pooling_launch
from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided
from .operands import FLOATS, check_integer, checked_sizes, count_blocks


def fused_block_mean(x: Tensor, variable_block_sizes: Tensor, block_elements: int) -> Tensor:
    """Sum all the slots of each block in float32, padding included, and divide by the block's size.

    Args:
        x: float16, bfloat16 or float32 [batch, heads, blocks * block_elements, d].
        variable_block_sizes: integers [blocks]. A size of 0 gives NaN or an infinity.
        block_elements: the slots in a block.

    Returns:
        [batch, heads, blocks, d] in x's dtype.
    """
    check_strided("x", x, ("batch", "heads", "length", "d"), FLOATS)
    check_integer("block_elements", block_elements, 1)
    blocks = count_blocks("x", x.shape[2], block_elements)
    sizes = checked_sizes("variable_block_sizes", variable_block_sizes, blocks, x.device)
    return ops.block_mean.default(x, sizes, block_elements)


torch.library.define(add_op_namespace_prefix("block_mean"), "(Tensor x, Tensor sizes, int block) -> Tensor")
torch.library.impl(add_op_namespace_prefix("block_mean"), "default", pooling_launch.block_mean)

torch.library.define(add_op_namespace_prefix("block_mean_backward"), "(Tensor grad, Tensor sizes, int block) -> Tensor")
torch.library.impl(add_op_namespace_prefix("block_mean_backward"), "default", pooling_launch.block_mean_gradient)


@torch.library.register_fake(add_op_namespace_prefix("block_mean"))
def _fake_means(x: Tensor, sizes: Tensor, block: int) -> Tensor:
    return x.new_empty((*x.shape[:2], sizes.shape[0], x.shape[3]))


@torch.library.register_fake(add_op_namespace_prefix("block_mean_backward"))
def _fake_gradient(grad: Tensor, sizes: Tensor, block: int) -> Tensor:
    return grad.new_empty((*grad.shape[:2], grad.shape[2] * block, grad.shape[3]))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor, int], output: Tensor) -> None:
    _, sizes, ctx.block = inputs
    ctx.save_for_backward(sizes)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
    return ops.block_mean_backward.default(grad, *ctx.saved_tensors, ctx.block), None, None


torch.library.register_autograd(add_op_namespace_prefix("block_mean"), _differentiate, setup_context=_save)
