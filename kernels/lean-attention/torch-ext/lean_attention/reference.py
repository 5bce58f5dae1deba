"""The same computations in plain torch, sharing no code with the kernels. They check nothing and use no scratch.

Every step's result is rounded to `precision`. A `score_mod` here is a torch function with the parameters of this
module's `relative_bias_score_mod`.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

ScoreMod = Callable[[Tensor, int, Tensor, int, Tensor], Tensor]


def relative_bias_score_mod(scores: Tensor, q_pos: int, kv_pos: Tensor, q_idx: int, aux: Tensor) -> Tensor:
    """New scores [heads, tokens] for request `q_idx`, whose tokens are at `kv_pos`."""
    distances = q_pos - kv_pos
    near = (distances >= 0) & (distances < aux.shape[2])
    biased = scores.clone()
    biased[:, near] += aux[q_idx][:, distances[near]].to(scores.dtype)
    return biased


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
    score_mod: ScoreMod | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    batch_invariant: bool = False,
    out_dtype: torch.dtype | None = None,
    return_lse: bool = False,
    precision: torch.dtype = torch.float64,
) -> Tensor | tuple[Tensor, Tensor]:
    """The results are in `precision`, whatever `out_dtype` is."""
    batch, heads, head_size = q.shape
    _, kv_heads, value_size = v_cache.shape
    k_scale, v_scale = (x.item() if isinstance(x, Tensor) else x for x in (k_scale, v_scale))
    scale = (head_size**-0.5 if sm_scale is None else sm_scale) * k_scale
    # Products are summed in float32 at least, as a GPU's matmul does, so that scaled FP8 cannot overflow float16.
    wide = torch.promote_types(precision, torch.float32)
    sink = q.new_full((heads,), -math.inf, dtype=precision) if sinks is None else sinks.to(precision)
    out, lse = q.new_zeros((batch, heads, value_size), dtype=precision), sink.repeat(batch, 1)
    bounds = kv_indptr.tolist()
    for request in range(batch):
        slots = kv_indices[bounds[request] : bounds[request + 1]].long()
        last = len(slots) - 1
        if last < 0:
            continue
        queries = q[request].to(wide).unflatten(0, (kv_heads, -1))
        scores = (queries @ _gather(k_cache, slots, wide).mT * scale).flatten(0, 1).to(precision)
        if logit_cap > 0:
            scores = logit_cap * torch.tanh(scores / logit_cap)
        if 0 < xai_temperature_len < last:
            scores = scores * (math.log2(last) / math.log2(xai_temperature_len))
        if score_mod is not None and aux_tensors is not None:
            scores = score_mod(scores, last, torch.arange(len(slots), device=q.device), request, aux_tensors[0])
        weights, lse[request] = _softmax(torch.cat([scores, sink[:, None]], 1), 1)
        weights = weights[:, :-1].to(wide).unflatten(0, (kv_heads, -1))
        out[request] = (weights @ _gather(v_cache, slots, wide) * v_scale).flatten(0, 1)
    return (out, lse) if return_lse else out


def decode_attention_dense(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    mask: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> Tensor:
    return _attend_dense(q, k_cache, v_cache, mask, sm_scale, logit_cap, sinks, precision)[0]


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: Tensor,
    block_table: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
    precision: torch.dtype = torch.float64,
) -> Tensor | tuple[Tensor, Tensor]:
    batch, queries, heads, _ = q.shape
    page_size, left, right = k_cache.shape[1], window_size[0], 0 if causal else window_size[1]
    out = q.new_zeros((batch, queries, heads, v_cache.shape[3]), dtype=precision)
    lse = q.new_zeros((batch, heads, queries), dtype=precision)
    for sequence, cached in enumerate(cache_seqlens.tolist()):
        length = 0 if cached < 0 else cached + (0 if k is None else k.shape[1])
        tokens = torch.arange(length, device=q.device)
        pages, offsets = block_table[sequence, tokens // page_size].long(), tokens % page_size
        if k is not None and v is not None and length:
            k_cache[pages[cached:], offsets[cached:]] = k[sequence]
            v_cache[pages[cached:], offsets[cached:]] = v[sequence]
        ahead = tokens - torch.arange(length - queries, length, device=q.device)[:, None]
        seen = ((ahead >= -left) | (left < 0)) & ((ahead <= right) | (right < 0))
        tensors = (x.transpose(0, 1)[None] for x in (q[sequence], k_cache[pages, offsets], v_cache[pages, offsets]))
        one_q, keys, values = tensors
        one = slice(sequence, sequence + 1)
        out[one], lse[one] = _attend_dense(one_q, keys, values, seen, softmax_scale, softcap, s_aux, precision)
    return (out, lse) if return_softmax_lse else out


def merge_attention_states(
    outputs: Tensor, lses: Tensor, *, precision: torch.dtype = torch.float64
) -> tuple[Tensor, Tensor]:
    has_tokens = outputs.ndim == 5
    lses = lses.mT if has_tokens else lses
    lses = lses.masked_fill(lses.isinf(), -math.inf)
    weights, lse = _softmax(lses.to(torch.promote_types(precision, torch.float32)), 0)
    present = outputs.to(precision).where(lses[..., None] != -math.inf, 0)
    return (weights[..., None].to(precision) * present).sum(0), lse.mT if has_tokens else lse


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
    score_mod: ScoreMod | None = None,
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
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    is_lean = enable_lean and lean_locks is not None
    if has_mla and (is_lean or q.shape[1] != k_buffer.shape[1]):
        v_buffer = k_buffer[..., : v_buffer.shape[2]]
    attend = partial(
        decode_attention, q, k_buffer, v_buffer, kv_indptr, kv_indices, sm_scale=sm_scale, k_scale=k_scale,
        v_scale=v_scale, logit_cap=logit_cap, xai_temperature_len=xai_temperature_len, score_mod=score_mod,
        aux_tensors=aux_tensors, return_lse=True, precision=precision,
    )  # fmt: skip
    result, lse = attend(sinks=sinks)
    if gate_sink is not None:
        gate, gate_sinks = (x[: len(q)].to(precision) for x in gate_sink)
        result = result * gate.unflatten(1, result.shape[1:]).sigmoid() * (lse - gate_sinks).sigmoid()[..., None]
    o.copy_(result)
    if lse_out is not None:
        lse_out.copy_(lse if sinks is None else attend()[1])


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
    score_mod: ScoreMod | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    uneven_batch: Tensor | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: tuple[Tensor, Tensor] | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    values = k_buffer[..., : v_buffer.shape[2]] if has_mla else v_buffer
    decode_attention_fwd(
        q, k_buffer, values, o, kv_indptr, kv_indices, attn_logits, attn_lse, num_kv_splits, max_kv_splits,
        1.0, sm_scale_withk, v_scale, logit_cap, sinks, xai_temperature_len,
        score_mod=score_mod, aux_tensors=aux_tensors, lse_out=lse_out, gate_sink=gate_sink, precision=precision,
    )  # fmt: skip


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
    score_mod: ScoreMod | None = None,
    aux_tensors: Sequence[Tensor] | None = None,
    uneven_batch: Tensor | None = None,
    stop_at_request_splits: bool = False,
    lse_out: Tensor | None = None,
    gate_sink: tuple[Tensor, Tensor] | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    decode_attention_fwd_grouped(
        q, k_buffer, v_buffer, o, kv_indptr, kv_indices, attn_logits, attn_lse, num_kv_splits, max_kv_splits,
        sm_scale_withk, v_scale, logit_cap, sinks, xai_temperature_len,
        score_mod=score_mod, aux_tensors=aux_tensors, lse_out=lse_out, gate_sink=gate_sink, precision=precision,
    )  # fmt: skip


def decode_attention_fwd_paged(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    lse: Tensor,
    req_to_token: Tensor,
    b_seq_len: Tensor,
    attn_logits: Tensor,
    num_kv_splits: int,
    sm_scale: float,
    page_size: int = 1,
    logit_cap: float = 0.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    is_mla: bool = False,
    sliding_window: int | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> None:
    if is_mla and q.shape[1] != k_buffer.shape[-2]:
        v_buffer, v_scale = k_buffer[..., : v_buffer.shape[-1]], k_scale
    factors = [1.0 if x is None or k_buffer.element_size() > 1 else x for x in (k_scale, v_scale)]
    for request, length in enumerate(b_seq_len[: len(q)].tolist()):
        tokens = torch.arange(max(length, 0), device=q.device)
        tokens = tokens[-sliding_window:] if sliding_window and sliding_window > 0 else tokens
        pages, offsets = req_to_token[request, tokens // page_size].long(), tokens % page_size
        place = (pages, offsets) if k_buffer.ndim == 4 else pages * page_size + offsets
        k, v = (_gather(cache, place, torch.float64).transpose(0, 1) for cache in (k_buffer, v_buffer))
        one = slice(request, request + 1)
        o[one], lse[one] = decode_attention(
            q[one], k, v, torch.tensor([0, len(k)]), torch.arange(len(k), device=q.device), sm_scale=sm_scale,
            k_scale=factors[0], v_scale=factors[1], logit_cap=logit_cap, return_lse=True, precision=precision,
        )  # fmt: skip


def _attend_dense(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    scale: float | None,
    cap: float,
    sinks: Tensor | None,
    precision: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The output [batch, queries, heads, d_v] and the log-sum-exp [batch, heads, queries]."""
    batch, heads, queries, head_size = q.shape
    wide = torch.promote_types(precision, torch.float32)
    k, v = (x.to(wide).repeat_interleave(heads // x.shape[1], 1) for x in (k, v))
    scores = (q.to(wide) @ k.mT * (head_size**-0.5 if scale is None else scale)).to(precision)
    if cap > 0:
        scores = cap * torch.tanh(scores / cap)
    if mask is not None and mask.dtype == torch.bool:
        scores = scores.where(mask, -math.inf)
    elif mask is not None:
        scores = (scores + mask).to(precision).where(mask.to(wide) >= -(2.0**100), -math.inf)
    sink = q.new_full((heads,), -math.inf, dtype=precision) if sinks is None else sinks.to(precision)
    weights, lse = _softmax(torch.cat([scores, sink[:, None, None].expand(batch, heads, queries, 1)], 3), 3)
    return (weights[..., :-1].to(wide) @ v).to(precision).transpose(1, 2), lse


def _gather(cache: Tensor, slots: Tensor | tuple[Tensor, Tensor], dtype: torch.dtype) -> Tensor:
    """[kv_heads, tokens, channels]. FP8 goes as bytes, which every build of torch can index."""
    rows = cache.view(torch.uint8)[slots].view(cache.dtype) if cache.element_size() == 1 else cache[slots]
    return rows.to(dtype).transpose(0, 1)


def _softmax(scores: Tensor, dim: int) -> tuple[Tensor, Tensor]:
    """The weights, which are zero where every score is -inf, and the log-sum-exp."""
    lse = scores.logsumexp(dim, keepdim=True)
    return scores.softmax(dim).where(~lse.isinf(), 0), lse.squeeze(dim)
