"""Sparse prefill: attention over chosen rows of an unquantised key tensor, with gradients."""

from typing import Any

import torch
from torch import Tensor
from torch._prims_common import alert_not_deterministic
from torch.autograd.function import once_differentiable

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_number, check_tensor
from .attention import attend
from .formats import PLAIN_DTYPES, VALUE_DIM, check_head_dim, check_value_dim, packed
from .prefill_gradients import differentiate
from .scope import KeyScope


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> list[Tensor]:
    """Attend each query token to the keys that its indices name. A key's first 512 channels are its value.

    `out` and `lse` are differentiable in q, kv and attn_sink. kv's gradient is summed by atomics, in no fixed order.

    Args:
        q: bfloat16 or float16 [s_q, h_q, d], with d 512 or 576.
        kv: [s_kv, 1, d], in q's dtype.
        indices: int32 [s_q, 1, topk]. Entries outside [0, s_kv) are skipped; repeats count repeatedly.
        sm_scale: multiplies every dot product.
        d_v: must be 512.
        attn_sink: float32 [h_q]. Multiplies `out` by sigmoid(lse - sink) and changes nothing else.
        topk_length: int32 [s_q], the leading indices to keep for each token, clamped to [0, topk].

    Returns:
        `[out, max_logits, lse]`: [s_q, h_q, 512] in q's dtype, then float32 [s_q, h_q] twice, in natural
        logarithms. A token without valid keys gets 0, -inf and +inf.
    """
    check_tensor("q", q, ("s_q", "h_q", "d"), PLAIN_DTYPES)
    s_q, heads, head_dim = q.shape
    device = q.device
    check_head_dim("q's last dimension", head_dim)
    check_tensor("kv", kv, ("s_kv", 1, head_dim), (q.dtype,), device)
    check_tensor("indices", indices, (s_q, 1, "topk"), (torch.int32,), device)
    check_number("sm_scale", sm_scale)
    check_value_dim("d_v", d_v)
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, (heads,), (torch.float32,), device)
    if topk_length is not None:
        check_tensor("topk_length", topk_length, (s_q,), (torch.int32,), device)
    return list(ops.sparse_prefill.default(q, kv, indices, float(sm_scale), attn_sink, topk_length))


torch.library.define(
    add_op_namespace_prefix("sparse_prefill"),
    "(Tensor q, Tensor kv, Tensor indices, float scale, Tensor? sink, Tensor? topk_length) -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("sparse_prefill"))
def _allocate_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    s_q, heads, _head_dim = q.shape
    max_logits = q.new_empty((s_q, heads), dtype=torch.float32)
    return q.new_empty((s_q, heads, VALUE_DIM)), max_logits, torch.empty_like(max_logits)


@torch.library.impl(add_op_namespace_prefix("sparse_prefill"), "default")
def _sparse_prefill(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, sink: Tensor | None, topk_length: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    outputs = _allocate_outputs(q)
    # kv's single head stands where a cache has its page size, so each key is a page of one.
    attend(q.unsqueeze(1), (KeyScope(kv, indices, topk_length),), scale, sink, *outputs)
    return outputs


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


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, kv, indices, ctx.scale, sink, topk_length = inputs
    out, max_logits, lse = output
    ctx.mark_non_differentiable(max_logits)
    ctx.save_for_backward(out, lse, q, kv, indices, sink, topk_length)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor, _max_logits_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_q, wants_kv, _, _, wants_sink, _ = ctx.needs_input_grad
    backward = ops.sparse_prefill_backward.default
    dq, dkv, dsink = backward(grad, lse_grad, *ctx.saved_tensors, ctx.scale, wants_q, wants_kv)
    return dq if wants_q else None, dkv if wants_kv else None, None, None, dsink if wants_sink else None, None


torch.library.register_autograd(add_op_namespace_prefix("sparse_prefill"), _differentiate, setup_context=_save)
