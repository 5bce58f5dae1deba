"""The whole operator's gradients, on tiled tokens."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan
from ..rows import as_bhsd, with_contiguous_rows
from ..selection.op import Selection
from ..sparse.steps import Inputs, Mix, attend_backward, new_prepared, new_room, prepare
from .branches import KEPT_SCHEMA, for_each_input
from .coarse import Coarse
from .coarse_gradients import slot_gradients


class _Backward(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    gate: AnyTensor
    sizes: AnyTensor
    q_sizes: AnyTensor
    sparse: AnyTensor
    lse: AnyTensor
    indices: AnyTensor
    q_means: AnyTensor
    k_means: AnyTensor
    v_means: AnyTensor
    weights: AnyTensor
    coarse: AnyTensor
    grad: AnyTensor
    block: int
    bshd: bool
    factor: float
    wants_gate: bool


def differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if torch.is_grad_enabled():  # only with `create_graph`; other passes skip the wrapper, which takes microseconds
        return once_differentiable(differentiate)(ctx, grad)
    if grad is None:
        return for_each_input(ctx, ())
    _topk, *options = ctx.options
    call = _Backward._make((*ctx.saved_tensors, grad, *options, ctx.needs_input_grad[3]))
    return for_each_input(ctx, _BACKWARD(call))


torch.library.define(
    add_op_namespace_prefix("video_backward"),
    f"(Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor sizes, Tensor q_sizes, {KEPT_SCHEMA}, Tensor grad, int block,"
    " bool bshd, float factor, bool wants_gate) -> Tensor[]",
)


@torch.library.register_fake(add_op_namespace_prefix("video_backward"))
def _new_gradients(*call: Any) -> list[AnyTensor]:
    return [x.new_empty(x.shape) for x in call[: 4 if _Backward(*call).wants_gate else 3]]


def _plan(plan: Plan, call: _Backward) -> list[Operand]:
    gradients = _new_gradients(*call)
    q, k, v, gate, grad = (as_bhsd(x, call.bshd) for x in (*call[:4], with_contiguous_rows(call.grad)))
    results = [as_bhsd(x, call.bshd) for x in gradients]
    coarse = Coarse(call.q_means, call.k_means, call.v_means, call.weights, call.coarse)
    prepared = new_prepared(call.lse)
    coarse_gradient, *pooled = (x.new_empty(x.shape) for x in (coarse.out, *coarse[:3]))

    mix_gradient = Mix(coarse_gradient, results[3] if call.wants_gate else None)
    prepare(plan, grad, call.sparse, call.lse, call.block, prepared, Mix(coarse.out, gate, call.factor), mix_gradient)
    slot_gradients(plan, coarse, coarse_gradient, call.q_sizes, call.sizes, pooled)
    inputs = Inputs(q, k, v, Selection(call.indices, None), call.sizes, call.block)
    attend_backward(plan, inputs, grad, prepared, new_room(plan, inputs), results[:3], pooled)
    return gradients


_BACKWARD = Operation(_Backward, _plan, lambda call: ops.video_backward.default(*call))

torch.library.impl(add_op_namespace_prefix("video_backward"), "default", lambda *call: _BACKWARD.run(_Backward(*call)))
