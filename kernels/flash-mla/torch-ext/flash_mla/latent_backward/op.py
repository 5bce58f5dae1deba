"""The plan and the registered op of sparse prefill's gradients, which `latent.op` gives to autograd."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._prims_common import alert_not_deterministic

from .._ops import add_op_namespace_prefix
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, packed, unaligned, varying
from .coefficients import Lines, plan_coefficients
from .launches import Backward

_PATHS = Paths(__package__, "hopper", "portable")


class Saved(NamedTuple):
    """The op's arguments, which the forward call has checked."""

    grad: AnyTensor
    lse_grad: AnyTensor
    out: AnyTensor
    lse: AnyTensor
    q: AnyTensor
    kv: AnyTensor
    indices: AnyTensor
    sink: AnyTensor
    lengths: AnyTensor
    scale: float
    wants_q: bool
    wants_kv: bool


def _gradients(saved: Saved, kv_dtype: torch.dtype) -> tuple[AnyTensor, AnyTensor, AnyTensor]:
    """Of q, kv and the sink. One that is not wanted is empty."""
    q, kv = saved.q, saved.kv
    dkv = kv.new_empty(kv.shape if saved.wants_kv else 0, dtype=kv_dtype)
    return q.new_empty(q.shape if saved.wants_q else 0), dkv, saved.lse.new_empty(q.shape[1])


def _plan(plan: Plan, saved: Saved) -> tuple[Operand, Operand, Operand]:
    dq, dkv, dsink = _gradients(saved, torch.float32)
    plan.call(Tensor.zero_, dkv)
    if saved.q.numel() == 0:
        plan.call(Tensor.zero_, dsink)
        return dq, dkv, dsink
    lines = _lines_of(saved)
    if saved.indices.shape[2] == 0 or dq.numel() + dkv.numel() == 0:
        plan_coefficients(plan, lines)
        plan.call(Tensor.zero_, dq)
    else:
        keys = (saved.kv[:, 0], saved.indices[:, 0], saved.lengths)
        _PATHS.build(plan, Backward(saved.q, *keys, saved.scale, lines, dq, dkv))
    plan.call(torch.sum, lines.sink_terms, 0, out=dsink)
    return dq, dkv, dsink


def _lines_of(saved: Saved) -> Lines:
    lse = saved.lse.contiguous()
    return Lines(
        grad=packed(saved.grad),
        out=packed(saved.out),
        lse=lse,
        lse_grad=saved.lse_grad.contiguous(),
        sink=unaligned(lse if saved.sink is None else saved.sink),
        has_sink=varying(int(saved.sink is not None)),
        sink_terms=lse.new_empty(lse.shape),
    )


_BACKWARD = Operation(
    Saved, _plan, growing=("grad", "lse_grad", "out", "lse", "q", "kv", "indices", "lengths", "scale")
)

torch.library.define(
    add_op_namespace_prefix("sparse_prefill_backward"),
    "(Tensor grad, Tensor lse_grad, Tensor out, Tensor lse, Tensor q, Tensor kv, Tensor indices, Tensor? sink,"
    " Tensor? topk_length, float scale, bool wants_q, bool wants_kv) -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("sparse_prefill_backward"))
def _describe_gradients(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    saved = Saved(*arguments)
    return _gradients(saved, saved.kv.dtype)


@torch.library.impl(add_op_namespace_prefix("sparse_prefill_backward"), "default")
def _sparse_prefill_backward(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    saved = Saved(*arguments)
    if saved.wants_kv:
        alert_not_deterministic("The gradient of flash_mla_sparse_fwd's kv")
    dq, dkv, dsink = _BACKWARD.run(saved)
    # Rounded after the run, whose scratch is by then free.
    return dq, dkv.to(saved.kv.dtype), dsink
