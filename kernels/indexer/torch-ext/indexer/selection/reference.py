"""Top-k by stable sorts."""

import math

import torch
from torch import Tensor

_SORTED_AT_ONCE = 1 << 24


def top_positions(
    scores: Tensor, lengths: Tensor, k: int, starts: Tensor | None = None, prefers_high: bool = False
) -> Tensor:
    """int32 [rows, k]: each row's chosen positions in ascending order, and then -1."""
    (rows, columns), device = scores.shape, scores.device
    starts = torch.zeros(rows, dtype=torch.int64, device=device) if starts is None else starts.long().clamp(0, columns)
    lengths = lengths.long().clamp(min=0).minimum(columns - starts)
    out = torch.full((rows, k), -1, dtype=torch.int32, device=device)
    step = max(_SORTED_AT_ONCE // max(columns, 1), 1)
    for part in (slice(first, first + step) for first in range(0, rows, step)):
        positions = torch.arange(columns, device=device) - starts[part, None]
        is_inside = (positions >= 0) & (positions < lengths[part, None])
        # float64 has room below every float32: for -inf, then NaN, then the columns outside the row.
        ranks = (scores[part].detach().double() + 0.0).nan_to_num(-1e300, math.inf, -1e200).where(is_inside, -math.inf)
        positions = positions.where(is_inside, columns)
        if prefers_high:
            ranks, positions = ranks.flip(1), positions.flip(1)
        chosen = positions.gather(1, ranks.argsort(dim=1, descending=True, stable=True)[:, :k]).sort().values
        out[part, : chosen.shape[1]] = chosen.where(chosen < columns, -1)
    return out


def top_k_page_table_transform(
    input: Tensor,
    src_page_table: Tensor,
    lengths: Tensor,
    k: int,
    row_to_batch: Tensor | None = None,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    page_table_row_starts: Tensor | None = None,
    *,
    page_size: int = 1,
    out: Tensor | None = None,
    out_raw_indices: Tensor | None = None,
) -> Tensor:
    rows, (requests, pages) = torch.arange(len(input), device=input.device), src_page_table.shape
    request = rows if row_to_batch is None else row_to_batch.long()
    first = next((x.long() for x in (page_table_row_starts, row_starts) if x is not None), torch.zeros_like(rows))
    is_inside = (request >= 0) & (request < requests) & (first >= 0)
    lengths = lengths.long().minimum((pages - first) * page_size).where(is_inside, 0)
    positions = top_positions(input, lengths, k, row_starts, tie_break == 2)
    row, place = (positions >= 0).nonzero(as_tuple=True)
    chosen = positions[row, place]
    slot = src_page_table[request[row], first[row] + chosen // page_size].long() * page_size + chosen % page_size
    slots = positions.index_put((row, place), slot.where(slot >> 31 == 0, -1).int())
    if out_raw_indices is not None:
        out_raw_indices.copy_(positions)
    return slots if out is None else out.copy_(slots)


def top_k_ragged_transform(
    input: Tensor,
    offsets: Tensor | None,
    lengths: Tensor,
    k: int,
    deterministic: bool = False,
    tie_break: int = 0,
    dsa_graph_safe: bool = False,
    row_starts: Tensor | None = None,
    *,
    out: Tensor | None = None,
) -> Tensor:
    positions = top_positions(input, lengths, k, row_starts, tie_break == 2)
    indices = positions if offsets is None else (positions + offsets[:, None]).where(positions >= 0, -1)
    return indices if out is None else out.copy_(indices)


def fast_topk_v2(score: Tensor, lengths: Tensor, topk: int, row_starts: Tensor | None = None) -> Tensor:
    return top_positions(score, lengths, topk, row_starts)


def fast_topk_transform_fused(
    score: Tensor,
    lengths: Tensor,
    page_table_size_1: Tensor,
    cu_seqlens_q: Tensor,
    topk: int,
    row_starts: Tensor | None = None,
) -> Tensor:
    rows = torch.arange(len(score), device=score.device)
    requests = (cu_seqlens_q <= rows[:, None]).sum(1) - 1
    starts = {"row_starts": row_starts, "page_table_row_starts": torch.zeros_like(rows)}
    return top_k_page_table_transform(score, page_table_size_1, lengths, topk, requests, **starts)  # type: ignore[arg-type]


def fast_topk_transform_ragged_fused(
    score: Tensor, lengths: Tensor, topk_indices_offset: Tensor, topk: int, row_starts: Tensor | None = None
) -> Tensor:
    return top_k_ragged_transform(score, topk_indices_offset, lengths, topk, row_starts=row_starts)


def top_k_per_row_prefill(
    logits: Tensor,
    cu_seqlen_ks: Tensor,
    cu_seqlen_ke: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    starts = cu_seqlen_ks[:num_rows].long().clamp(min=0)
    lengths = cu_seqlen_ke[:num_rows] - starts
    raw_topk_indices[:num_rows] = top_positions(logits[:num_rows], lengths, topk_tokens, starts)


def top_k_per_row_decode(
    logits: Tensor,
    next_n: int,
    seq_lens: Tensor,
    raw_topk_indices: Tensor,
    num_rows: int,
    stride0: int,
    stride1: int,
    topk_tokens: int,
) -> None:
    if seq_lens.ndim == 1:
        seq_lens = seq_lens[:, None] + torch.arange(1 - next_n, 1, device=seq_lens.device)
    raw_topk_indices[:num_rows] = top_positions(logits[:num_rows], seq_lens.flatten()[:num_rows], topk_tokens)
