"""Latent attention's plans, registered ops and autograd."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan
from ..cache.formats import VALUE_DIM
from .attention import DenseAttention, Keys, SparseAttention
from .calls import DenseDecode, Prefill, SparseDecode, format_of_keys

_PATHS = Paths(__package__, "hopper", "portable")


def _new_outputs(q: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    """`out` and `lse`, both contiguous."""
    lines = q.shape[:-1]
    return q.new_empty((*lines, VALUE_DIM)), q.new_empty(lines, dtype=torch.float32)


def _prefill_outputs(q: AnyTensor, *_: object) -> tuple[AnyTensor, AnyTensor, AnyTensor]:
    out, lse = _new_outputs(q)
    return out, lse.new_empty(lse.shape), lse


def _decode_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    out, lse = _new_outputs(q)
    return out, lse.mT


def _plan_prefill(plan: Plan, call: Prefill) -> list[Operand]:
    q, kv, indices, scale, sink, lengths = call.checked()
    out, max_logits, lse = _prefill_outputs(q)
    # Prefill is sparse decode with one token a request, and pages of one key.
    scopes, key_format = (Keys(kv[:, None], indices, lengths),), format_of_keys(q)
    _PATHS.build(plan, SparseAttention(q[:, None], scopes, key_format, scale, sink, out, lse, max_logits))
    return [out, max_logits, lse]


def _plan_sparse_decode(plan: Plan, call: SparseDecode) -> tuple[Operand, Operand]:
    call = call.checked()
    scopes: tuple[Keys, ...] = (Keys(call.cache, call.indices, call.lengths, call.rope_cache),)
    if call.extra_cache is not None:
        scopes += (Keys(call.extra_cache, call.extra_indices, call.extra_lengths),)
    key_format, (out, lse) = format_of_keys(call.q, call.is_fp8), _new_outputs(call.q)
    may_split = not call.batch_invariant
    _PATHS.build(plan, SparseAttention(call.q, scopes, key_format, call.scale, call.sink, out, lse, None, may_split))
    return out, lse.mT


def _plan_dense_decode(plan: Plan, call: DenseDecode) -> tuple[Operand, Operand]:
    q, cache, table, lengths, scale, causal, batch_invariant, leftpad, rope_cache = call.checked()
    batch, s_q, heads, head_dim = q.shape
    kv_heads = int(cache.shape[2])
    group = heads // kv_heads
    # All of a KV head's tokens and query heads become the rows of one query, so that its keys are read once.
    rows = q.view(batch, s_q, kv_heads, group, head_dim).transpose(1, 2).reshape(batch, kv_heads, s_q * group, head_dim)
    out, lse = _new_outputs(q)
    causal_tokens, may_split = s_q if causal else 1, not batch_invariant
    attention = DenseAttention(
        rows, cache, table, lengths, format_of_keys(q), scale, causal_tokens, out, lse, may_split, leftpad, rope_cache
    )
    _PATHS.build(plan, attention)
    return _by_token(out, kv_heads), _by_token(lse, kv_heads).mT


def _by_token(result: Operand, kv_heads: int) -> Operand:
    """Reorder a [b, s_q, h_q, ...] that was filled as [b, h_kv, s_q, group, ...]. It is a copy if both exceed 1."""
    batch, s_q, heads, *rest = result.shape
    return result.view(batch, kv_heads, s_q, heads // kv_heads, *rest).transpose(1, 2).contiguous().view(result.shape)


def _trace_prefill(call: Prefill) -> list[Tensor]:
    return list(ops.sparse_prefill.default(*call.checked()))


def _trace_sparse_decode(call: SparseDecode) -> tuple[Tensor, Tensor]:
    return ops.sparse_decode.default(*call.checked())


def _trace_dense_decode(call: DenseDecode) -> tuple[Tensor, Tensor]:
    return ops.dense_decode.default(*call.checked())


PREFILL = Operation(Prefill, _plan_prefill, _trace_prefill, growing=("q", "kv", "indices", "lengths", "scale"))
# Each batch size of a decode has plans of its own, whose runs then have little of the schedule left to compute.
SPARSE_DECODE = Operation(
    SparseDecode,
    _plan_sparse_decode,
    _trace_sparse_decode,
    growing=("cache", "indices", "extra_cache", "extra_indices", "scale", "rope_cache"),
)
DENSE_DECODE = Operation(
    DenseDecode, _plan_dense_decode, _trace_dense_decode, growing=("cache", "table", "scale", "rope_cache")
)

torch.library.define(
    add_op_namespace_prefix("sparse_prefill"),
    "(Tensor q, Tensor kv, Tensor indices, float scale, Tensor? sink, Tensor? topk_length) -> (Tensor, Tensor, Tensor)",
)
torch.library.define(
    add_op_namespace_prefix("sparse_decode"),
    "(Tensor q, Tensor cache, Tensor indices, Tensor? lengths,"
    " Tensor? extra_cache, Tensor? extra_indices, Tensor? extra_lengths, float scale, Tensor? sink,"
    " bool is_fp8, bool batch_invariant, Tensor? rope_cache=None) -> (Tensor, Tensor)",
)
torch.library.define(
    add_op_namespace_prefix("dense_decode"),
    "(Tensor q, Tensor cache, Tensor table, Tensor lengths, float scale, bool causal, bool batch_invariant,"
    " Tensor? leftpad=None, Tensor? rope_cache=None) -> (Tensor, Tensor)",
)
torch.library.register_fake(add_op_namespace_prefix("sparse_prefill"), _prefill_outputs)
torch.library.register_fake(add_op_namespace_prefix("sparse_decode"), _decode_outputs)
torch.library.register_fake(add_op_namespace_prefix("dense_decode"), _decode_outputs)


@torch.library.impl(add_op_namespace_prefix("sparse_prefill"), "default")
def _sparse_prefill(*fields: Any) -> tuple[Tensor, ...]:
    return tuple(PREFILL.run(Prefill(*fields)))


@torch.library.impl(add_op_namespace_prefix("sparse_decode"), "default")
def _sparse_decode(*fields: Any) -> tuple[Tensor, Tensor]:
    return SPARSE_DECODE.run(SparseDecode(*fields))


@torch.library.impl(add_op_namespace_prefix("dense_decode"), "default")
def _dense_decode(*fields: Any) -> tuple[Tensor, Tensor]:
    return DENSE_DECODE.run(DenseDecode(*fields))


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
