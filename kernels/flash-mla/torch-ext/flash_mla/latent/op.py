"""Latent attention's plans, registered ops and autograd."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, is_aligned
from ..cache.formats import VALUE_DIM
from .attention import DenseAttention, Keys, SparseAttention
from .calls import DenseDecode, Prefill, SparseDecode, dtype_of_output, format_of_keys

_PATHS = Paths(__package__, "hopper", "ampere", "portable")


def _new_lse(q: AnyTensor) -> AnyTensor:
    return q.new_empty(q.shape[:-1], dtype=torch.float32)


def _new_out(q: AnyTensor) -> AnyTensor:
    return q.new_empty((*q.shape[:-1], VALUE_DIM), dtype=dtype_of_output(q))


def _filled_for(out: Operand | None, q: Operand, may_have_gaps: bool = False) -> Operand:
    """What a path fills: the caller's `out` if it can, and otherwise fresh memory."""
    if out is None or not is_aligned(out):
        return _new_out(q)
    if out.is_contiguous() or (may_have_gaps and out[0].is_contiguous() and out.stride(0) > out[0].numel()):
        return out
    return _new_out(q)


def _delivered(plan: Plan, filled: Operand, out: Operand | None) -> Operand:
    if out is None:
        return filled
    if filled is not out:
        plan.call(Tensor.copy_, out, filled)
    return out


def _plan_prefill(plan: Plan, call: Prefill) -> list[Operand]:
    q, kv, indices, scale, sink, lengths, in_base_2, out = call.checked()
    filled, max_logits, lse = _filled_for(out, q, may_have_gaps=True), _new_lse(q), _new_lse(q)
    # Prefill is sparse decode with one token a request, and pages of one key.
    scopes, key_format = (Keys(kv[:, None], indices, lengths),), format_of_keys(q)
    attention = SparseAttention(q[:, None], scopes, key_format, key_format, scale, sink, filled, lse, max_logits)
    out_stride = filled.stride(0) if filled is out and not filled.is_contiguous() else None
    _PATHS.build(plan, attention._replace(in_base_2=in_base_2, out_stride=out_stride))
    return [_delivered(plan, filled, out), max_logits, lse]


def _plan_sparse_decode(plan: Plan, call: SparseDecode) -> tuple[Operand, Operand]:
    call = call.checked()
    _, formats = call.formats()
    scopes: tuple[Keys, ...] = (Keys(call.cache, call.indices, call.lengths, call.rope_cache),)
    if call.extra_cache is not None:
        scopes += (Keys(call.extra_cache, call.extra_indices, call.extra_lengths),)
    filled, lse, invariant = _filled_for(call.out, call.q), _new_lse(call.q), call.batch_invariant
    _PATHS.build(plan, SparseAttention(call.q, scopes, *formats, call.scale, call.sink, filled, lse, None, invariant))
    return _delivered(plan, filled, call.out), lse.mT


def _plan_dense_decode(plan: Plan, call: DenseDecode) -> tuple[Operand, Operand]:
    q, cache, table, lengths, scale, causal, batch_invariant, leftpad, rope_cache, *descales, out = call.checked()
    batch, s_q, heads, head_dim = q.shape
    kv_heads = int(cache.shape[2])
    group, is_reordered = heads // kv_heads, kv_heads > 1 and s_q > 1
    # All of a KV head's tokens and query heads become the rows of one query, so that its keys are read once.
    rows = q.view(batch, s_q, kv_heads, group, head_dim).transpose(1, 2).reshape(batch, kv_heads, s_q * group, head_dim)
    filled, lse = _filled_for(None if is_reordered else out, q), _new_lse(q)
    causal_tokens, key_format = s_q if causal else 1, format_of_keys(q)
    attention = DenseAttention(
        rows, cache, table, lengths, key_format, scale, causal_tokens, filled, lse, batch_invariant, leftpad, rope_cache
    )
    _PATHS.build(plan, attention._replace(descales=tuple(descales)) if q.dtype == torch.uint8 else attention)
    if not is_reordered:
        return _delivered(plan, filled, out), lse.mT
    return _by_token(plan, filled, kv_heads, out), _by_token(plan, lse, kv_heads, None).mT


def _by_token(plan: Plan, filled: Operand, kv_heads: int, out: Operand | None) -> Operand:
    """Copy a [b, s_q, h_q, ...] that was filled as [b, h_kv, s_q, group, ...] into its proper order."""
    batch, s_q, heads, *rest = filled.shape
    ordered = filled.view(batch, kv_heads, s_q, heads // kv_heads, *rest).transpose(1, 2)
    out = filled.new_empty(filled.shape) if out is None else out
    plan.call(Tensor.copy_, out.view(ordered.shape), ordered)
    return out


def _trace_prefill(call: Prefill) -> list[Tensor]:
    *fields, out = call.checked()
    if out is None:
        return list(ops.sparse_prefill.default(*fields))
    for name, tensor in (("q", call.q), ("kv", call.kv), ("attn_sink", call.sink), ("out", out)):
        if tensor is not None and tensor.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"got out, which needs {name} not to require a gradient")
    return [out, *ops.sparse_prefill_into.default(out, *fields)]


def _trace_sparse_decode(call: SparseDecode) -> tuple[Tensor, Tensor]:
    *fields, out = call.checked()
    return ops.sparse_decode.default(*fields) if out is None else (out, ops.sparse_decode_into.default(out, *fields))


def _trace_dense_decode(call: DenseDecode) -> tuple[Tensor, Tensor]:
    *fields, out = call.checked()
    return ops.dense_decode.default(*fields) if out is None else (out, ops.dense_decode_into.default(out, *fields))


PREFILL = Operation(Prefill, _plan_prefill, _trace_prefill, growing=("q", "kv", "indices", "lengths", "scale", "out"))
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

_PREFILL_FIELDS = (
    "Tensor q, Tensor kv, Tensor indices, float scale, Tensor? sink, Tensor? topk_length, bool in_base_2=False"
)
_SPARSE_FIELDS = (
    "Tensor q, Tensor cache, Tensor indices, Tensor? lengths,"
    " Tensor? extra_cache, Tensor? extra_indices, Tensor? extra_lengths, float scale, Tensor? sink,"
    " bool is_fp8, bool batch_invariant, Tensor? rope_cache=None, str? kv_format=None, bool use_legacy=False"
)
_DENSE_FIELDS = (
    "Tensor q, Tensor cache, Tensor table, Tensor lengths, float scale, bool causal, bool batch_invariant,"
    " Tensor? leftpad=None, Tensor? rope_cache=None, Tensor? descale_q=None, Tensor? descale_k=None"
)
torch.library.define(add_op_namespace_prefix("sparse_prefill"), f"({_PREFILL_FIELDS}) -> (Tensor, Tensor, Tensor)")
torch.library.define(add_op_namespace_prefix("sparse_decode"), f"({_SPARSE_FIELDS}) -> (Tensor, Tensor)")
torch.library.define(add_op_namespace_prefix("dense_decode"), f"({_DENSE_FIELDS}) -> (Tensor, Tensor)")
# An op cannot return its argument, so each has a twin that takes `out` and returns only the statistics.
torch.library.define(
    add_op_namespace_prefix("sparse_prefill_into"), f"(Tensor(a!) out, {_PREFILL_FIELDS}) -> (Tensor, Tensor)"
)
torch.library.define(add_op_namespace_prefix("sparse_decode_into"), f"(Tensor(a!) out, {_SPARSE_FIELDS}) -> Tensor")
torch.library.define(add_op_namespace_prefix("dense_decode_into"), f"(Tensor(a!) out, {_DENSE_FIELDS}) -> Tensor")


@torch.library.register_fake(add_op_namespace_prefix("sparse_prefill"))
def _fake_prefill(q: Tensor, *_: object) -> tuple[Tensor, Tensor, Tensor]:
    return _new_out(q), _new_lse(q), _new_lse(q)


@torch.library.register_fake(add_op_namespace_prefix("sparse_prefill_into"))
def _fake_prefill_into(out: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _new_lse(out), _new_lse(out)


@torch.library.register_fake(add_op_namespace_prefix("sparse_decode"))
@torch.library.register_fake(add_op_namespace_prefix("dense_decode"))
def _fake_decode(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _new_out(q), _new_lse(q).mT


@torch.library.register_fake(add_op_namespace_prefix("sparse_decode_into"))
@torch.library.register_fake(add_op_namespace_prefix("dense_decode_into"))
def _fake_decode_into(out: Tensor, *_: object) -> Tensor:
    return _new_lse(out).mT


@torch.library.impl(add_op_namespace_prefix("sparse_prefill"), "default")
def _sparse_prefill(*fields: Any) -> tuple[Tensor, ...]:
    return tuple(PREFILL.run(Prefill(*fields)))


@torch.library.impl(add_op_namespace_prefix("sparse_decode"), "default")
def _sparse_decode(*fields: Any) -> tuple[Tensor, Tensor]:
    return SPARSE_DECODE.run(SparseDecode(*fields))


@torch.library.impl(add_op_namespace_prefix("dense_decode"), "default")
def _dense_decode(*fields: Any) -> tuple[Tensor, Tensor]:
    return DENSE_DECODE.run(DenseDecode(*fields))


@torch.library.impl(add_op_namespace_prefix("sparse_prefill_into"), "default")
def _sparse_prefill_into(out: Tensor, *fields: Any) -> tuple[Tensor, ...]:
    return tuple(PREFILL.run(Prefill(*fields)._replace(out=out))[1:])


@torch.library.impl(add_op_namespace_prefix("sparse_decode_into"), "default")
def _sparse_decode_into(out: Tensor, *fields: Any) -> Tensor:
    return SPARSE_DECODE.run(SparseDecode(*fields)._replace(out=out))[1]


@torch.library.impl(add_op_namespace_prefix("dense_decode_into"), "default")
def _dense_decode_into(out: Tensor, *fields: Any) -> Tensor:
    return DENSE_DECODE.run(DenseDecode(*fields)._replace(out=out))[1]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]) -> None:
    q, kv, indices, ctx.scale, sink, topk_length, ctx.in_base_2 = inputs
    out, max_logits, lse = output
    ctx.mark_non_differentiable(max_logits)
    ctx.save_for_backward(out, lse, q, kv, indices, sink, topk_length)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor, _max_logits_grad: Tensor, lse_grad: Tensor) -> tuple[Tensor | None, ...]:
    wants_q, wants_kv, _, _, wants_sink, *_ = ctx.needs_input_grad
    out, lse, *inputs = ctx.saved_tensors
    if ctx.in_base_2:
        lse, lse_grad = lse * math.log(2), lse_grad / math.log(2)
    backward = ops.sparse_prefill_backward.default
    dq, dkv, dsink = backward(grad, lse_grad, out, lse, *inputs, ctx.scale, wants_q, wants_kv)
    return dq if wants_q else None, dkv if wants_kv else None, None, None, dsink if wants_sink else None, None, None


torch.library.register_autograd(add_op_namespace_prefix("sparse_prefill"), _differentiate, setup_context=_save)
