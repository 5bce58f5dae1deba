"""The checks, outputs, registration and gradients of the merge."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, check_strided, check_tensor, is_tensor
from ..limits import FLOATS, LARGEST_HEAD_SIZE

_PATHS = Paths(__package__, "portable")


class States(NamedTuple):
    outputs: AnyTensor
    lses: AnyTensor


class Call(NamedTuple):
    outputs: Operand  # [shards, batch, tokens, heads, d_v]
    lses: Operand  # [shards, batch, tokens, heads]
    out: Operand  # dense in that order, as is `lse`
    lse: Operand


def _checked(call: States) -> States:
    outputs, lses = call
    has_tokens = is_tensor(outputs) and outputs.ndim == 5
    rows = ("shards", "batch", "tokens", "heads") if has_tokens else ("shards", "batch", "heads")
    check_tensor("outputs", outputs, (*rows, "d_v"), FLOATS)
    sizes = outputs.shape
    if not 1 <= sizes[-1] <= LARGEST_HEAD_SIZE:
        raise ValueError(f"outputs' last dimension must be from 1 to {LARGEST_HEAD_SIZE}, got {sizes[-1]}")
    shape = (sizes[0], sizes[1], sizes[3], sizes[2]) if has_tokens else sizes[:3]
    check_strided("lses", lses, shape, (torch.float32,), outputs.device)
    return call


torch.library.define(add_op_namespace_prefix("merge_states"), "(Tensor outputs, Tensor lses) -> (Tensor, Tensor)")


@torch.library.register_fake(add_op_namespace_prefix("merge_states"))
def _outputs(outputs: AnyTensor, lses: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    lse = lses.new_empty(outputs.shape[1:-1])
    return outputs.new_empty(outputs.shape[1:]), lse.mT if outputs.ndim == 5 else lse


def _plan(plan: Plan, call: States) -> tuple[Operand, Operand]:
    outputs, lses = _checked(call)
    out, lse = _outputs(outputs, lses)
    by_token = (outputs, lses.mT) if outputs.ndim == 5 else (outputs[:, :, None], lses[:, :, None])
    _PATHS.build(plan, Call(*by_token, out, lse))
    return out, lse


def _trace(call: States) -> tuple[Tensor, Tensor]:
    return ops.merge_states.default(*_checked(call))


MERGE = Operation(States, _plan, _trace, growing=("outputs", "lses"))


@torch.library.impl(add_op_namespace_prefix("merge_states"), "default")
def _merge_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return MERGE.run(States(outputs, lses))


def _save(ctx: Any, inputs: tuple[Tensor, Tensor], output: object) -> None:
    ctx.save_for_backward(*inputs)


def _gradients(ctx: Any, out_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor, Tensor]:
    """In float32. Empty shards are masked, not multiplied by 0, since what belongs to them may be NaN."""
    outputs, lses = ctx.saved_tensors
    has_tokens = outputs.ndim == 5
    if has_tokens:
        lses, lse_grad = lses.mT, lse_grad.mT
    is_empty, out_grad = lses.isinf(), out_grad.float()
    weights = lses.masked_fill(is_empty, -torch.inf).softmax(0).masked_fill(is_empty, 0)
    outputs_grad = (weights[..., None] * out_grad).masked_fill(is_empty[..., None], 0)
    weights_grad = (outputs.masked_fill(is_empty[..., None], 0) * out_grad).sum(-1)
    lses_grad = (weights * (weights_grad - (weights * weights_grad).sum(0) + lse_grad)).masked_fill(is_empty, 0)
    return outputs_grad.to(outputs.dtype), lses_grad.mT if has_tokens else lses_grad


torch.library.register_autograd(add_op_namespace_prefix("merge_states"), _gradients, setup_context=_save)
