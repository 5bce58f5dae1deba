"""Decode attention in one call, which owns its scratch and returns its result."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import launch
from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_number
from .call import Call, LeanScratch
from .gates import _LEAN_BLOCK_M
from .operands import OPERANDS_SCHEMA, Operands, check_operands
from .portable.states import total_lse

# Batch invariance forbids choosing this by the batch. With 8 KV heads it gives one request 128 programs.
_INVARIANT_SPLITS = 16


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    *,
    sm_scale: float | None = None,
    k_scale: float = 1.0,
    v_scale: float = 1.0,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend one query token per request to the slots `kv_indices[kv_indptr[b] : kv_indptr[b + 1]]`.

    Args:
        q: float16, bfloat16 or float32 [batch, heads, d].
        k_cache, v_cache: [slots, kv_heads, d] and [slots, kv_heads, d_v], both in q's dtype or both in one FP8
            dtype. For MLA, pass `k_cache[..., :d_v]` as `v_cache`, and values are taken from the keys already loaded.
        kv_indptr: int32 [>= batch + 1].
        kv_indices: int32 or int64 slots. Their values are not checked, nor are those of `kv_indptr`.
        sm_scale: multiplies every dot product; d ** -0.5 by default.
        k_scale, v_scale: multiply the stored keys and values.
        logit_cap: if positive, a score s becomes `logit_cap * tanh(s / logit_cap)`.
        sinks: [heads], one more score for each head, with a value of zero. It is neither scaled nor capped.
        xai_temperature_len: if positive and below a request's last position p, its scores are multiplied by
            `log(p) / log(xai_temperature_len)`.
        score_mod, aux_tensors: a Triton function that changes the scores last, and a list of the one tensor
            [batch, heads, r] that it reads. See `relative_bias_score_mod`.
        batch_invariant: make each request's bits independent of the rest of the batch, by split-K instead of Lean.
        out_dtype: q's dtype, the default, or float32.
        return_lse: also return the log-sum-exp.

    Returns:
        The output [batch, heads, d_v], which is zero for an empty request. With `return_lse`, `(output, lse)`:
        `lse` is float32 [batch, heads], the natural logarithm of the softmax's denominator, the sink included.
    """
    if sm_scale is not None:
        check_number("sm_scale", sm_scale)
    operands = check_operands(
        ("k_cache", "v_cache"), q, k_cache, v_cache, kv_indptr, kv_indices, sm_scale, k_scale, v_scale, logit_cap,
        sinks, xai_temperature_len, score_mod, aux_tensors,
    )  # fmt: skip
    if out_dtype not in (None, q.dtype, torch.float32):
        raise TypeError(f"out_dtype must be q's dtype or torch.float32, got {out_dtype!r} for {q.dtype} queries")
    out, lse = ops.decode.default(out_dtype or q.dtype, bool(batch_invariant), *operands)
    return (out, lse) if return_lse else out


torch.library.define(
    add_op_namespace_prefix("decode"),
    f"(ScalarType out_dtype, bool batch_invariant, {OPERANDS_SCHEMA}) -> (Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("decode"))
def _allocate_outputs(
    out_dtype: torch.dtype, batch_invariant: bool, q: Tensor, k: Tensor, v: Tensor, *_: object
) -> tuple[Tensor, Tensor]:
    batch, heads, _head_size = q.shape
    return q.new_empty((batch, heads, v.shape[2]), dtype=out_dtype), q.new_empty((batch, heads), dtype=torch.float32)


@torch.library.impl(add_op_namespace_prefix("decode"), "default")
def _decode(out_dtype: torch.dtype, batch_invariant: bool, *fields: Any) -> tuple[Tensor, Tensor]:
    operands = Operands(*fields)
    out, lse = _allocate_outputs(out_dtype, batch_invariant, *operands)
    if lse.numel():
        attend = _by_fixed_splits if batch_invariant else _by_lean
        attend(operands.to_call(out, _is_leading_channels(operands.v, operands.k)), lse)
    return out, lse


def _is_leading_channels(v: Tensor, k: Tensor) -> bool:
    return v.shape[2] < k.shape[2] and v.data_ptr() == k.data_ptr() and v.stride() == k.stride()


def _by_lean(call: Call, lse: Tensor) -> None:
    batch, heads, value_size = call.out.shape
    rows = (launch.lean_programs(call), _LEAN_BLOCK_M)
    scratch = LeanScratch(lse.new_empty(rows), lse.new_empty(rows), lse.new_empty((*rows, value_size)))
    launch.lean(call, lse.new_empty((batch, heads, 1, value_size)), lse, scratch, lse_counts_sink=True)


def _by_fixed_splits(call: Call, lse: Tensor) -> None:
    batch, heads, value_size = call.out.shape
    chunk_outputs = lse.new_empty((batch, heads, _INVARIANT_SPLITS, value_size))
    chunk_lses = lse.new_full((batch, heads, _INVARIANT_SPLITS), -math.inf)
    launch.split_k(call, chunk_outputs, chunk_lses, call.kv_indptr.new_full((batch,), _INVARIANT_SPLITS))
    total_lse(chunk_lses, call.sinks, lse)
