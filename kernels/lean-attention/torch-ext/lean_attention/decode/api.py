"""Decode attention in one call, and SGLang's three entry points, which write into buffers that the caller owns."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .call import NO_LEAN, Decode, Forward
from .op import DECODE, FORWARD
from .score_mod_registry import key_and_aux


def decode_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    *,
    sm_scale: float | None = None,
    k_scale: float | Tensor = 1.0,
    v_scale: float | Tensor = 1.0,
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
        k_scale, v_scale: multiply the stored keys and values. Each is a number, or a floating-point tensor of one
            element on q's device or the CPU.
        logit_cap: if positive, a score s becomes `logit_cap * tanh(s / logit_cap)`.
        sinks: [heads], one more score for each head, with a value of zero. It is neither scaled nor capped.
        xai_temperature_len: if positive and below a request's last position p, its scores are multiplied by
            `log(p) / log(xai_temperature_len)`.
        score_mod, aux_tensors: a Triton function that changes the scores last, and a list of the one tensor
            [batch, heads, r] that it reads. See `relative_bias_score_mod`. Nothing else reads `aux_tensors`.
        batch_invariant: make each request's bits independent of the rest of the batch.
        out_dtype: q's dtype, the default, or float32.
        return_lse: also return the log-sum-exp.

    Returns:
        The output [batch, heads, d_v], which is zero for an empty request. With `return_lse`, `(output, lse)`:
        `lse` is float32 [batch, heads], the natural logarithm of the softmax's denominator, the sink included.
    """
    key, aux = key_and_aux(score_mod, aux_tensors)
    tensors = q, k_cache, v_cache, kv_indptr, kv_indices
    scores = sm_scale, k_scale, v_scale, logit_cap, sinks, xai_temperature_len, key, aux
    fields = *tensors, *scores, batch_invariant, out_dtype, return_lse
    return DECODE(Decode(*fields))


def decode_attention_fwd(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale: float,
    k_scale: float | Tensor,
    v_scale: float | Tensor,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    enable_lean: bool | None = None,
    lean_Mp: Tensor | None = None,
    lean_Lp: Tensor | None = None,
    lean_Op: Tensor | None = None,
    lean_locks: Tensor | None = None,
    uneven_batch: Tensor | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: tuple[Tensor, Tensor] | None = None,
) -> None:
    """Attend one query token per request to its cached tokens, and write the result to `o`.

    Runs Lean if `enable_lean` is truthy and `lean_locks` is given, and split-K otherwise. See `decode_attention`
    for the arguments that the two share.

    Args:
        o: [batch, heads, d_v], in q's dtype or float32.
        attn_logits: float32 scratch [>= batch, heads, max_kv_splits, d_v].
        attn_lse: contiguous float32, addressed at `attn_logits`' offsets divided by d_v. Split-K writes the
            log-sum-exp of each non-empty chunk, without the sink. Lean writes every entry, and only their
            logsumexp over the splits has a meaning.
        num_kv_splits: int32 [>= batch], split-K's chunks for each request, clamped to [1, max_kv_splits].
        has_mla: take the values from the first d_v channels of the keys. Split-K with one query head for each
            KV head reads `v_buffer` regardless.
        use_pdl, page_size, uneven_batch: hints that change nothing. Indices are token slots at every page size.
        lean_Mp, lean_Lp, lean_Op: contiguous float32 scratch [P, 16], [P, 16] and [P, 16, d_v], for P programs.
        lean_locks: int32 [P], left as it is.
        stop_at_request_splits: changes nothing, since the merge never reads past a request's own chunks.
        lse_out: float32 [batch, heads], filled with the natural log-sum-exp, without any sink.
        gate_sink: `(gate [batch, heads * d_v], sinks [batch, heads])`, which multiply the output by
            `sigmoid(gate) * sigmoid(lse - sinks)`. It excludes the argument `sinks`.
    """
    key, aux = key_and_aux(score_mod, aux_tensors)
    tensors = q, k_buffer, v_buffer, kv_indptr, kv_indices
    scores = sm_scale, k_scale, v_scale, logit_cap, sinks, xai_temperature_len, key, aux
    gate, gate_sinks = (None, None) if gate_sink is None else _pair(gate_sink)
    buffers = o, attn_logits, attn_lse, num_kv_splits, max_kv_splits, lse_out, gate, gate_sinks
    lean = enable_lean, lean_Mp, lean_Lp, lean_Op, lean_locks
    fields = *tensors, *scores, *buffers, has_mla, use_pdl, stop_at_request_splits, page_size, False, *lean
    FORWARD(Forward(*fields))


def decode_attention_fwd_grouped(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale_withk: float | Tensor,
    v_scale: float | Tensor,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    has_mla: bool = False,
    use_pdl: bool = False,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    uneven_batch: Tensor | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: tuple[Tensor, Tensor] | None = None,
) -> None:
    """The split-K of `decode_attention_fwd`, for any group size. `sm_scale_withk` is `sm_scale * k_scale`."""
    key, aux = key_and_aux(score_mod, aux_tensors)
    tensors = q, k_buffer, v_buffer, kv_indptr, kv_indices
    scores = 1.0, sm_scale_withk, v_scale, logit_cap, sinks, xai_temperature_len, key, aux
    gate, gate_sinks = (None, None) if gate_sink is None else _pair(gate_sink)
    buffers = o, attn_logits, attn_lse, num_kv_splits, max_kv_splits, lse_out, gate, gate_sinks
    fields = *tensors, *scores, *buffers, has_mla, use_pdl, stop_at_request_splits, page_size, True, *NO_LEAN
    FORWARD(Forward(*fields))


def decode_attention_fwd_normal(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    attn_logits: Tensor,
    attn_lse: Tensor,
    num_kv_splits: Tensor,
    max_kv_splits: int,
    sm_scale_withk: float | Tensor,
    v_scale: float | Tensor,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    xai_temperature_len: int = -1,
    page_size: int = 1,
    score_mod: Any = None,
    aux_tensors: Sequence[Tensor] | None = None,
    uneven_batch: Tensor | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: tuple[Tensor, Tensor] | None = None,
) -> None:
    """`decode_attention_fwd_grouped` without `has_mla`."""
    key, aux = key_and_aux(score_mod, aux_tensors)
    tensors = q, k_buffer, v_buffer, kv_indptr, kv_indices
    scores = 1.0, sm_scale_withk, v_scale, logit_cap, sinks, xai_temperature_len, key, aux
    gate, gate_sinks = (None, None) if gate_sink is None else _pair(gate_sink)
    buffers = o, attn_logits, attn_lse, num_kv_splits, max_kv_splits, lse_out, gate, gate_sinks
    fields = *tensors, *scores, *buffers, False, False, stop_at_request_splits, page_size, True, *NO_LEAN
    FORWARD(Forward(*fields))


def _pair(gate_sink: Any) -> Sequence[Tensor]:
    if not isinstance(gate_sink, (tuple, list)):
        raise TypeError(f"gate_sink must be a pair of tensors, got {type(gate_sink).__name__}")
    if len(gate_sink) != 2:
        raise ValueError(f"gate_sink must be a pair of tensors, got {len(gate_sink)} items")
    if gate_sink[0] is None or gate_sink[1] is None:
        raise TypeError("gate_sink must be a pair of tensors, got None in it")
    return gate_sink
