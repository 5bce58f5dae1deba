"""Sequences laid end to end in one row, as continuous batching gives them. The host never reads their lengths."""

import torch
import torch.nn.functional as F
from torch import Tensor

from ..decode.api import decode_attention
from .masks import Window, key_ranges, range_mask


def _ranges(queries: int, cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Each query's first key, and one past its last. Queries after the last sequence are padding, and have none."""
    rows = torch.arange(queries, dtype=cu_seq_lens_q.dtype, device=cu_seq_lens_q.device)
    sequence = torch.searchsorted(cu_seq_lens_q[1:], rows, right=True)
    following = (sequence + 1).clamp(max=cu_seq_lens_q.shape[0] - 1)
    first, stop = cu_seq_lens_k[sequence], cu_seq_lens_k[following]
    return key_ranges(stop - cu_seq_lens_q[following] + rows, first, stop, window)


def packed_mask(queries: int, tokens: int, cu_seq_lens_q: Tensor, cu_seq_lens_k: Tensor, window: Window) -> Tensor:
    first, stop = _ranges(queries, cu_seq_lens_q, cu_seq_lens_k, window)
    # Some of SDPA's backends give NaN for a row that sees nothing, and the next layer would read that as a key.
    is_padding = first == stop
    return range_mask(first.masked_fill(is_padding, 0), stop.masked_fill(is_padding, 1), tokens)


def decode_packed(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seq_lens_q: Tensor,
    cu_seq_lens_k: Tensor,
    window: Window,
    *,
    scale: float | None,
    cap: float,
    sinks: Tensor | None,
) -> Tensor:
    """No sequence has more than one query, so no key is listed twice."""
    queries = query.shape[2]
    first, stop = _ranges(queries, cu_seq_lens_q, cu_seq_lens_k, window)
    indptr = F.pad((stop - first).cumsum(0, dtype=torch.int32), (1, 0))
    places = torch.arange(key.shape[2], dtype=torch.int32, device=key.device)
    owners = torch.searchsorted(indptr[1:-1], places, right=True)
    indices = places + (first - indptr[:-1])[owners]
    q, k, v = (x[0].transpose(0, 1) for x in (query, key, value))
    out = decode_attention(q, k, v, indptr, indices, sm_scale=scale, logit_cap=cap, sinks=sinks)
    return out[None]  # type: ignore[return-value, call-overload]
