"""The op for sparse prefill's gradients."""

import torch
from torch import Tensor
from torch._prims_common import alert_not_deterministic

from ._ops import add_op_namespace_prefix
from .formats import packed
from .prefill_gradients import differentiate
from .scope import KeyScope

torch.library.define(
    add_op_namespace_prefix("sparse_prefill_backward"),
    "(Tensor grad, Tensor lse_grad, Tensor out, Tensor lse, Tensor q, Tensor kv, Tensor indices, Tensor? sink,"
    " Tensor? topk_length, float scale, bool wants_q, bool wants_kv) -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("sparse_prefill_backward"))
def _describe_gradients(
    grad: Tensor, lse_grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, kv: Tensor, indices: Tensor,
    sink: Tensor | None, topk_length: Tensor | None, scale: float, wants_q: bool, wants_kv: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    return q.new_empty(q.shape if wants_q else 0), kv.new_empty(kv.shape if wants_kv else 0), lse.new_empty(q.shape[1])


@torch.library.impl(add_op_namespace_prefix("sparse_prefill_backward"), "default")
def _sparse_prefill_backward(
    grad: Tensor, lse_grad: Tensor, out: Tensor, lse: Tensor, q: Tensor, kv: Tensor, indices: Tensor,
    sink: Tensor | None, topk_length: Tensor | None, scale: float, wants_q: bool, wants_kv: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    """A gradient that is not wanted is empty."""
    if wants_kv:
        alert_not_deterministic("The gradient of flash_mla_sparse_fwd's kv")
    dq = q.new_empty(q.shape if wants_q else 0)
    dkv = lse.new_zeros(kv.shape if wants_kv else 0)
    with torch.cuda.device_of(q):
        dsink = differentiate(
            q, KeyScope(kv, indices, topk_length), scale, sink, out, lse, packed(grad), lse_grad, dq, dkv
        )
    return dq, dkv.to(kv.dtype), dsink
