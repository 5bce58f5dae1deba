"""The registered ops of variable-length attention, for arguments that have been checked."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import _runtime
from ._ops import add_op_namespace_prefix, ops
from .formats import packed
from .portable import varlen as portable
from .shared.sequences import Call
from .shared.varlen_statistics import make_statistics

_CALL = "Tensor q, Tensor k, Tensor v, Tensor q_offsets, Tensor k_offsets, float scale, bool causal"


def attend(*call: Any) -> tuple[Tensor, Tensor]:
    """Takes the fields of a `Call`. `lse` is [h_q, total_q]."""
    return ops.varlen.default(*call)


def _choose_path(call: Call, device: _runtime.Device) -> Any:
    if _runtime.hopper_allowed(device):
        from .hopper.varlen import launch as hopper

        if hopper.can_attend(call):
            return hopper
    return portable


torch.library.define(add_op_namespace_prefix("varlen"), f"({_CALL}) -> (Tensor, Tensor)")


@torch.library.register_fake(add_op_namespace_prefix("varlen"))
def _allocate_outputs(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    tokens, heads, _head_dim = q.shape
    return q.new_empty((tokens, heads, v.shape[2])), q.new_empty((heads, tokens), dtype=torch.float32)


@torch.library.impl(add_op_namespace_prefix("varlen"), "default")
def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    call = Call(*arguments)
    device = _runtime.describe_device(call.q.device)
    path = _choose_path(call, device)
    out, lse = _allocate_outputs(*call)
    if out.numel() > 0:
        with torch.cuda.device_of(out):
            path.attend(call, out, lse, device)
    return out, lse


torch.library.define(
    add_op_namespace_prefix("varlen_backward"),
    f"(Tensor grad, Tensor out, Tensor lse, {_CALL}) -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("varlen_backward"))
def _allocate_gradients(
    grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


@torch.library.impl(add_op_namespace_prefix("varlen_backward"), "default")
def _backward(grad: Tensor, out: Tensor, lse: Tensor, *arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    call = Call(*arguments)
    dq, dk, dv = _allocate_gradients(grad, out, lse, *call)
    if dq.numel() == 0 or dk.numel() == 0:
        return dq.zero_(), dk.zero_(), dv.zero_()
    device = _runtime.describe_device(dq.device)
    grad = packed(grad)
    with torch.cuda.device_of(dq):
        statistics = make_statistics(call, grad, out, lse)
        _choose_path(call, device).differentiate(call, grad, statistics, dq, dk, dv, device)
    return dq, dk, dv


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    *tensors, ctx.scale, ctx.causal = inputs
    ctx.save_for_backward(*output, *tensors)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor, _lse_gradient: Tensor) -> tuple[Tensor | None, ...]:
    return *ops.varlen_backward.default(grad, *ctx.saved_tensors, ctx.scale, ctx.causal), None, None, None, None


torch.library.register_autograd(add_op_namespace_prefix("varlen"), _differentiate, setup_context=_save)
