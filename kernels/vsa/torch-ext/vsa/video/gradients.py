"""The whole operator's gradients, on tiled tokens.

They take two operations, so that the coarse branch's scratch is freed before the sparse one's is allocated.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan
from ..rows import as_bhsd, with_contiguous_rows
from ..selection.op import Selection
from ..sparse.prepare import Prepared
from ..sparse.steps import Inputs, Mix, attend_backward, new_prepared, new_room, prepare
from .branches import for_each_input
from .coarse import Coarse, slot_gradients


class _CoarseBackward(NamedTuple):
    grad: AnyTensor
    gate: AnyTensor
    sizes: AnyTensor
    q_sizes: AnyTensor
    sparse: AnyTensor
    lse: AnyTensor
    q_means: AnyTensor
    k_means: AnyTensor
    v_means: AnyTensor
    weights: AnyTensor
    coarse: AnyTensor
    block: int
    bshd: bool
    factor: float
    wants_gate: bool


class _SparseBackward(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    grad: AnyTensor
    indices: AnyTensor
    sizes: AnyTensor
    statistics: AnyTensor
    used_rows: AnyTensor
    pooled_dq: AnyTensor
    pooled_dk: AnyTensor
    pooled_dv: AnyTensor
    block: int
    bshd: bool


def differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # only with `create_graph`; other passes skip the wrapper, which takes microseconds
        return once_differentiable(differentiate)(ctx, grad)
    if grad is None:
        return for_each_input(ctx, ())
    q, k, v, gate, sizes, q_sizes, sparse, lse, indices, *coarse = ctx.saved_tensors
    _topk, block, bshd, factor = ctx.options
    grad = with_contiguous_rows(grad)  # once for both
    options = (block, bshd, factor, ctx.needs_input_grad[3])
    found = _COARSE(_CoarseBackward._make((grad, gate, sizes, q_sizes, sparse, lse, *coarse, *options)))
    gradients = _SPARSE(_SparseBackward._make((q, k, v, grad, indices, sizes, *found[:5], block, bshd)))
    return for_each_input(ctx, (*gradients, *found[5:]))


torch.library.define(
    add_op_namespace_prefix("video_coarse_backward"),
    "(Tensor grad, Tensor? gate, Tensor sizes, Tensor q_sizes, Tensor sparse, Tensor lse, Tensor q_means,"
    " Tensor k_means, Tensor v_means, Tensor weights, Tensor coarse, int block, bool bshd, float factor,"
    " bool wants_gate) -> Tensor[]",
)
torch.library.define(
    add_op_namespace_prefix("video_sparse_backward"),
    "(Tensor q, Tensor k, Tensor v, Tensor grad, Tensor indices, Tensor sizes, Tensor statistics, Tensor used_rows,"
    " Tensor pooled_dq, Tensor pooled_dk, Tensor pooled_dv, int block, bool bshd) -> Tensor[]",
)


@torch.library.register_fake(add_op_namespace_prefix("video_coarse_backward"))
def _new_coarse_results(*arguments: Any) -> list[AnyTensor]:
    """What is `Prepared`, the three pooled gradients, and the gate's if it is wanted."""
    call = _CoarseBackward(*arguments)
    differentiated = [call.q_means, call.k_means, call.v_means] + [call.gate] * call.wants_gate
    return [*new_prepared(call.lse), *(x.new_empty(x.shape) for x in differentiated)]


@torch.library.register_fake(add_op_namespace_prefix("video_sparse_backward"))
def _new_gradients(*call: Any) -> list[AnyTensor]:
    return [x.new_empty(x.shape) for x in call[:3]]


def _plan_coarse(plan: Plan, call: _CoarseBackward) -> list[Operand]:
    results = _new_coarse_results(*call)
    coarse = Coarse(call.q_means, call.k_means, call.v_means, call.weights, call.coarse)
    coarse_gradient, scratch = (x.new_empty(x.shape) for x in (coarse.out, coarse.weights))
    grad, gate, dgate = (as_bhsd(x, call.bshd) for x in (call.grad, call.gate, results[5] if call.wants_gate else None))
    mix, mix_gradient = Mix(coarse.out, gate, call.factor), Mix(coarse_gradient, dgate)
    prepare(plan, grad, call.sparse, call.lse, call.block, Prepared(*results[:2]), mix, mix_gradient)
    slot_gradients(plan, coarse, coarse_gradient, (call.q_sizes, call.sizes, call.sizes), scratch, results[2:5])
    return results


def _plan_sparse(plan: Plan, call: _SparseBackward) -> list[Operand]:
    gradients = _new_gradients(*call)
    q, k, v, grad, *results = (as_bhsd(x, call.bshd) for x in (*call[:4], *gradients))
    inputs = Inputs(q, k, v, Selection(call.indices, None), call.sizes, call.block)
    prepared, pooled = Prepared(call.statistics, call.used_rows), (call.pooled_dq, call.pooled_dk, call.pooled_dv)
    attend_backward(plan, inputs, grad, prepared, new_room(plan, inputs), results, pooled)
    return gradients


_COARSE = Operation(_CoarseBackward, _plan_coarse, lambda call: ops.video_coarse_backward.default(*call))
_SPARSE = Operation(_SparseBackward, _plan_sparse, lambda call: ops.video_sparse_backward.default(*call))

torch.library.impl(
    add_op_namespace_prefix("video_coarse_backward"), "default", lambda *call: _COARSE.run(_CoarseBackward(*call))
)
torch.library.impl(
    add_op_namespace_prefix("video_sparse_backward"), "default", lambda *call: _SPARSE.run(_SparseBackward(*call))
)
