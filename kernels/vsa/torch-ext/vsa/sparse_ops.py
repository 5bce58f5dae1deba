"""The registered ops of block-sparse attention, for arguments that have been checked."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import launch
from ._ops import add_op_namespace_prefix, ops
from .layout import as_bhsd
from .selection import Selection

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor indices, Tensor counts, Tensor sizes"


def attend_by_mask(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor, sizes: Tensor, block: int, bshd: bool
) -> tuple[Tensor, Tensor]:
    return ops.sparse.default(q, k, v, *ops.select_by_mask.default(mask), sizes, block, bshd)


def attend_by_indices(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor, sizes: Tensor, block: int, bshd: bool
) -> tuple[Tensor, Tensor]:
    selection = ops.select_by_indices.default(indices, counts, sizes.shape[0])
    return ops.sparse.default(q, k, v, *selection, sizes, block, bshd)


torch.library.define(add_op_namespace_prefix("sparse"), f"({_OPERANDS}, int block, bool bshd) -> (Tensor, Tensor)")


@torch.library.register_fake(add_op_namespace_prefix("sparse"))
def _allocate_outputs(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor, sizes: Tensor, block: int, bshd: bool
) -> tuple[Tensor, Tensor]:
    return q.new_empty(q.shape), q.new_empty(as_bhsd(q, bshd).shape[:3], dtype=torch.float32)


@torch.library.impl(add_op_namespace_prefix("sparse"), "default")
def _forward(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor, sizes: Tensor, block: int, bshd: bool
) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_outputs(q, k, v, indices, counts, sizes, block, bshd)
    q, k, v = (as_bhsd(x, bshd) for x in (q, k, v))
    launch.attend(q, k, v, Selection(indices, counts), sizes, block, lse, as_bhsd(out, bshd))
    return out, lse


torch.library.define(
    add_op_namespace_prefix("sparse_backward"),
    f"({_OPERANDS}, Tensor out, Tensor lse, Tensor grad, int block, bool bshd) -> Tensor[]",
)


@torch.library.register_fake(add_op_namespace_prefix("sparse_backward"))
def _allocate_gradients(q: Tensor, k: Tensor, v: Tensor, *_: object) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v)]


@torch.library.impl(add_op_namespace_prefix("sparse_backward"), "default")
def _backward(
    q: Tensor, k: Tensor, v: Tensor, indices: Tensor, counts: Tensor, sizes: Tensor,
    out: Tensor, lse: Tensor, grad: Tensor, block: int, bshd: bool,
) -> list[Tensor]:  # fmt: skip
    gradients = _allocate_gradients(q, k, v)
    q, k, v, out, grad, dq, dk, dv = (as_bhsd(x, bshd) for x in (q, k, v, out, grad, *gradients))
    prepared = launch.prepare_backward(grad, out, lse, block)
    launch.attend_backward(q, k, v, Selection(indices, counts), sizes, block, prepared, dq, dk, dv)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, ctx.block, ctx.bshd = inputs
    ctx.save_for_backward(*operands, *output)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor, _lse_gradient: Tensor) -> tuple[Tensor | None, ...]:
    gradients = ops.sparse_backward.default(*ctx.saved_tensors, grad, ctx.block, ctx.bshd)
    return *gradients, *[None] * 5


torch.library.register_autograd(add_op_namespace_prefix("sparse"), _differentiate, setup_context=_save)
