"""The plans, registered ops and autograd of variable-length attention."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, packed
from .arguments import KvPacked, QkvPacked, Separate
from .calls import Backward, Call, Forward

_PATHS = Paths(__package__, "hopper", "ampere", "portable")
_CALL = "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, float scale, bool causal"

torch.library.define(add_op_namespace_prefix("varlen"), f"({_CALL}) -> (Tensor, Tensor)")


@torch.library.register_fake(add_op_namespace_prefix("varlen"))
def _outputs(q: AnyTensor, k: AnyTensor, v: AnyTensor, *_: object) -> tuple[AnyTensor, AnyTensor]:
    tokens, heads, _head_dim = q.shape
    return q.new_empty((tokens, heads, v.shape[2])), q.new_empty((heads, tokens), dtype=torch.float32).mT


def _plan(plan: Plan, arguments: Separate | QkvPacked | KvPacked) -> tuple[Operand, Operand]:
    call = arguments.checked()
    out, lse = _outputs(*call)
    if out.numel() > 0:
        _PATHS.build(plan, Forward(call, out, lse.mT))
    return out, lse


def _trace(arguments: Separate | QkvPacked | KvPacked) -> tuple[Tensor, Tensor]:
    return ops.varlen.default(*arguments.checked())


# Every tensor's length changes from batch to batch, and the scale may too.
_TWO_SIDES = ("cu_seqlens_qo", "cu_seqlens_kv", "softmax_scale")
SEPARATE = Operation(Separate, _plan, _trace, growing=("q", "k", "v", *_TWO_SIDES))
QKV_PACKED = Operation(QkvPacked, _plan, _trace, growing=("qkv", "cu_seqlens", "softmax_scale"))
KV_PACKED = Operation(KvPacked, _plan, _trace, growing=("q", "kv", *_TWO_SIDES))


@torch.library.impl(add_op_namespace_prefix("varlen"), "default")
def _forward(*call: Any) -> tuple[Tensor, Tensor]:
    return SEPARATE.run(Separate(*call))


class Saved(NamedTuple):
    """The backward op's arguments, which end with a `Call`'s."""

    grad: AnyTensor
    lse_grad: AnyTensor
    out: AnyTensor
    lse: AnyTensor
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    q_offsets: AnyTensor
    k_offsets: AnyTensor
    scale: float
    causal: bool


torch.library.define(
    add_op_namespace_prefix("varlen_backward"),
    f"(Tensor grad, Tensor lse_grad, Tensor out, Tensor lse, {_CALL}) -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("varlen_backward"))
def _gradients(*arguments: Any) -> tuple[AnyTensor, ...]:
    saved = Saved(*arguments)
    return tuple(x.new_empty(x.shape) for x in (saved.q, saved.k, saved.v))


def _plan_backward(plan: Plan, saved: Saved) -> tuple[Operand, ...]:
    call, gradients = Call._make(saved[-len(Call._fields) :]), _gradients(*saved)
    if call.q.numel() == 0 or call.k.numel() == 0:
        for gradient in gradients:
            plan.call(Tensor.zero_, gradient)
        return gradients
    # A hook that offloads saved tensors may bring them back with other strides.
    results = saved.out.contiguous(), saved.lse.mT.contiguous()
    _PATHS.build(plan, Backward(call, packed(saved.grad), saved.lse_grad, *results, *gradients))
    return gradients


_BACKWARD = Operation(Saved, _plan_backward, growing=[name for name in Saved._fields if name != "causal"])


@torch.library.impl(add_op_namespace_prefix("varlen_backward"), "default")
def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    return _BACKWARD.run(Saved(*arguments))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.causal = inputs
    ctx.save_for_backward(*output, *tensors)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    gradients = ops.varlen_backward.default(grad, lse_grad, *ctx.saved_tensors, ctx.scale, ctx.causal)
    return *gradients, None, None, None, None


torch.library.register_autograd(add_op_namespace_prefix("varlen"), _differentiate, setup_context=_save)
