"""Block-sparse attention's checks, registered ops and gradients.

A call is two operations, so that what selection needs is freed before attention allocates. The first checks every
argument, sorts the selection, and returns the call of the second.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan, check_strided
from ..operands import check_lists, checked_blocks, checked_sizes
from ..rows import as_bhsd, with_contiguous_rows
from ..selection.op import Lists, Selection, batched_map, select_by_indices, select_by_mask
from . import steps


class ByMap(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    block_map: AnyTensor
    sizes: AnyTensor
    block: int
    bshd: bool


class ByIndices(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    indices: AnyTensor
    counts: AnyTensor
    sizes: AnyTensor
    block: int
    bshd: bool


Attention = ByIndices  # once it is checked, and has a `Selection`'s indices and counts


class _Gradients(NamedTuple):
    grad: AnyTensor
    lse_gradient: AnyTensor  # or None
    out: AnyTensor
    lse: AnyTensor
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    indices: AnyTensor
    counts: AnyTensor
    sizes: AnyTensor
    block: int
    bshd: bool


def _select_by_map(plan: Plan | None, call: ByMap) -> Attention:
    """Without a plan, by the registered op."""
    q, k, v, block_map, sizes, block, bshd = call
    blocks, mask = checked_blocks(q, k, v, block, bshd), batched_map(block_map)
    check_strided("block_map", mask, (1 if mask.shape[0] == 1 else blocks.batch, *blocks[1:]), (mask.dtype,), q.device)
    sizes = checked_sizes("variable_block_sizes", sizes, blocks.keys, q.device)
    listed = (mask.to(dtype=torch.bool), blocks.batch)
    indices, counts = ops.select_by_mask.default(*listed) if plan is None else select_by_mask(plan, *listed)
    return Attention(q, k, v, indices, counts, sizes, block, bshd)


def _select_by_indices(plan: Plan | None, call: ByIndices) -> Attention:
    q, k, v, indices, counts, sizes, block, bshd = call
    blocks = checked_blocks(q, k, v, block, bshd)
    check_lists(("q2k_idx", "q2k_num"), indices, counts, blocks[:3], q.device)
    sizes = checked_sizes("variable_block_sizes", sizes, blocks.keys, q.device)
    lists = Lists(indices, counts, blocks.keys)
    indices, counts = ops.select_by_indices.default(*lists) if plan is None else select_by_indices(plan, lists)
    return Attention(q, k, v, indices, counts, sizes, block, bshd)


def _selecting(fields: Any, select: Any) -> Operation:
    """Selection has no gradient, and hands q, k and v on as they are."""
    untracked = torch.no_grad()(lambda call: operation(call))
    operation: Operation = Operation(fields, select, lambda call: select(None, call), differentiate=untracked)
    return operation


_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor indices, Tensor counts, Tensor sizes, int block, bool bshd"
torch.library.define(add_op_namespace_prefix("sparse"), f"({_OPERANDS}) -> (Tensor, Tensor)")
torch.library.define(
    add_op_namespace_prefix("sparse_backward"),
    f"(Tensor grad, Tensor? lse_gradient, Tensor out, Tensor lse, {_OPERANDS}) -> Tensor[]",
)


@torch.library.register_fake(add_op_namespace_prefix("sparse"))
def _new_outputs(*arguments: Any) -> tuple[AnyTensor, AnyTensor]:
    q, *_, bshd = arguments
    return q.new_empty(q.shape), q.new_empty(as_bhsd(q, bshd).shape[:3], dtype=torch.float32)


@torch.library.register_fake(add_op_namespace_prefix("sparse_backward"))
def _new_gradients(*arguments: Any) -> list[AnyTensor]:
    call = _Gradients(*arguments)
    return [x.new_empty(x.shape) for x in (call.q, call.k, call.v)]


def _inputs(call: Attention | _Gradients) -> steps.Inputs:
    q, k, v = (as_bhsd(x, call.bshd) for x in (call.q, call.k, call.v))
    return steps.Inputs(q, k, v, Selection(call.indices, call.counts), call.sizes, call.block)


def _plan_attention(plan: Plan, call: Attention) -> tuple[Operand, Operand]:
    out, lse = _new_outputs(*call)
    steps.attend(plan, _inputs(call), lse, as_bhsd(out, call.bshd))
    return out, lse


def _plan_gradients(plan: Plan, call: _Gradients) -> list[Operand]:
    inputs, gradients, prepared = _inputs(call), _new_gradients(*call), steps.new_prepared(call.lse)
    grad, out, *results = (as_bhsd(x, call.bshd) for x in (with_contiguous_rows(call.grad), call.out, *gradients))
    steps.prepare(plan, grad, out, call.lse, call.block, prepared, lse_gradient=call.lse_gradient)
    steps.attend_backward(plan, inputs, grad, prepared, steps.new_room(plan, inputs), results)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *operands, ctx.block, ctx.bshd = inputs
    ctx.save_for_backward(*output, *operands)
    ctx.set_materialize_grads(False)  # few losses use the log-sum-exp


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor | None, lse_gradient: Tensor | None) -> tuple[Tensor | None, ...]:
    out, *saved = ctx.saved_tensors
    grad = torch.zeros_like(out) if grad is None else grad
    return *_GRADIENTS(_Gradients._make((grad, lse_gradient, out, *saved, ctx.block, ctx.bshd))), *[None] * 5


class BlockSparseAttention(torch.autograd.Function):
    """For eager calls, which it costs less than the registered op does."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> tuple[Tensor, Tensor]:
        outputs = ATTEND(Attention(*call))
        _save(ctx, call, outputs)
        return outputs

    backward: Any = staticmethod(_differentiate)


BY_MAP = _selecting(ByMap, _select_by_map)
BY_INDICES = _selecting(ByIndices, _select_by_indices)
ATTEND = Operation(
    Attention,
    _plan_attention,
    lambda call: ops.sparse.default(*call),
    differentiate=lambda call: BlockSparseAttention.apply(*call),
)
_GRADIENTS = Operation(_Gradients, _plan_gradients, lambda call: ops.sparse_backward.default(*call))

torch.library.impl(add_op_namespace_prefix("sparse"), "default", lambda *call: ATTEND.run(Attention(*call)))
torch.library.impl(
    add_op_namespace_prefix("sparse_backward"), "default", lambda *call: _GRADIENTS.run(_Gradients(*call))
)
torch.library.register_autograd(add_op_namespace_prefix("sparse"), _differentiate, setup_context=_save)
