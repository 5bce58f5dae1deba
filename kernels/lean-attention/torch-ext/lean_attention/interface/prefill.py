"""Attention in torch, for prefill and whatever else the kernels decline. Outputs are [batch, queries, heads, d_v]."""

import torch
import torch.nn.functional as F
from torch import Tensor

_SCORES_AT_ONCE = 1 << 26
_WIDEST_GROUPED_HEAD = 256


def fused(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, is_causal: bool, scale: float | None, dropout: float
) -> Tensor:
    """By SDPA, which has neither a cap nor sinks."""
    group = query.shape[1] // key.shape[1]
    # SDPA's fused backends share a KV head only in these cases. Its last resort would hold every score at once.
    shares = mask is None and query.dtype.itemsize == 2 and key.shape[3] == value.shape[3] <= _WIDEST_GROUPED_HEAD
    if group > 1 and not shares:
        key, value = key.repeat_interleave(group, 1), value.repeat_interleave(group, 1)
    if mask is not None and mask.dtype != torch.bool and mask.dtype != query.dtype:
        mask = mask.clamp(min=torch.finfo(query.dtype).min).to(query.dtype)
    out = F.scaled_dot_product_attention(
        query, key, value, mask, dropout, is_causal, scale=scale, enable_gqa=bool(group > 1 and shares)
    )
    return out.transpose(1, 2).contiguous()


def explicit(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    scale: float | None,
    dropout: float,
    cap: float,
    sinks: Tensor | None,
    keeps_weights: bool,
) -> tuple[Tensor, Tensor | None]:
    """By matmuls, for as many queries at a time as keep the scores small. `sinks` is [.., heads, queries or 1, 1]."""
    batch, heads, queries, head_size = query.shape
    kv_heads, tokens = key.shape[1:3]
    scale = head_size**-0.5 if scale is None else scale
    wide = torch.promote_types(query.dtype, torch.float32)
    step = max(_SCORES_AT_ONCE // max(batch * heads * tokens, 1), 1)
    outs, kept = [], []
    for first in range(0, max(queries, 1), step):
        part = query[:, :, first : first + step]
        rows = part.shape[2]
        grouped = heads // kv_heads * rows
        products = part.reshape(batch, kv_heads, grouped, head_size) @ key.mT
        scores = products.view(batch, heads, rows, tokens).to(wide) * scale
        if cap > 0:
            scores = cap * torch.tanh(scores / cap)
        if mask is not None:
            entries = _rows(mask, first, step)
            scores = scores.where(entries, torch.finfo(wide).min) if mask.dtype == torch.bool else scores + entries
        if sinks is not None:
            scores = torch.cat([scores, _rows(sinks, first, step).to(wide).expand(batch, heads, rows, 1)], 3)
        weights = F.dropout(scores.softmax(3)[..., :tokens].to(value.dtype), dropout)
        out = weights.reshape(batch, kv_heads, grouped, tokens) @ value
        outs.append(out.view(batch, heads, rows, value.shape[3]).transpose(1, 2))
        if keeps_weights:
            kept.append(weights)
    return torch.cat(outs, 1).contiguous(), torch.cat(kept, 2) if keeps_weights else None


def _rows(x: Tensor, first: int, count: int) -> Tensor:
    return x if x.ndim < 2 or x.shape[-2] == 1 else x[..., first : first + count, :]
