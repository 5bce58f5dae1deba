"""The two selections in plain torch. Indices come in rising order of position, and then -1."""

from collections.abc import Sequence

import torch
from torch import Tensor

from ..cache.reference import split_pages

# Of one step's products, in elements.
_MOST_PRODUCTS = 1 << 26


def select_keys(
    q: Tensor,
    kv: Tensor | Sequence[Tensor],
    weights: Tensor,
    cu_seq_len_k_start: Tensor,
    cu_seq_len_k_end: Tensor,
    k: int = 2048,
    *,
    max_seqlen_k: int | None = None,
    offsets: Tensor | None = None,
) -> Tensor:
    keys, scales = (kv, None) if isinstance(kv, Tensor) else kv
    starts, ends = cu_seq_len_k_start.long().clamp(min=0), cu_seq_len_k_end.long()
    if max_seqlen_k is not None:
        ends = ends.minimum(starts + max_seqlen_k)
    chosen = _best_positions(q, keys, scales, weights, starts, ends, k)
    if offsets is not None:
        chosen = torch.where(chosen < 0, -1, chosen + (offsets - starts)[:, None])
    return chosen.int()[:, None]


def select_paged_keys(
    q: Tensor,
    kv_cache: Tensor,
    weights: Tensor,
    context_lens: Tensor,
    block_table: Tensor | None,
    k: int = 2048,
    *,
    max_context_len: int | None = None,
    first_keys: Tensor | None = None,
    slot_table: Tensor | None = None,
    slot_page_size: int | None = None,
    as_positions: bool = False,
) -> Tensor:
    batch, queries, heads, _ = q.shape
    keys, scales = split_pages(kv_cache) if kv_cache.dtype == torch.uint8 else (kv_cache, None)
    pages, page_size = keys.shape[:2]
    table = torch.arange(batch, device=q.device)[:, None] if block_table is None else block_table
    slot_table, slot_page_size = table if slot_table is None else slot_table, slot_page_size or page_size
    ends = context_lens.long()
    if ends.ndim == 1:
        ends = ends[:, None] + torch.arange(1 - queries, 1, device=q.device)
    ends = ends.clamp(max=slot_table.shape[1] * slot_page_size)
    ends = ends if max_context_len is None else ends.clamp(max=max_context_len)
    starts = torch.zeros_like(ends) if first_keys is None else first_keys
    results = torch.full((batch, queries, k), -1, dtype=torch.int32, device=q.device)
    for b, own_weights in enumerate(weights.reshape(batch, queries, heads)):
        own, is_inside = table[b].clamp(0, pages - 1), ((table[b] >= 0) & (table[b] < pages))[:, None]
        own_keys = keys[own].float().where(is_inside[..., None], 0).flatten(0, 1)
        own_scales = None if scales is None else scales[own].where(is_inside, 0).flatten()
        chosen = _best_positions(q[b], own_keys, own_scales, own_weights, starts[b], ends[b], k)
        found = chosen[chosen >= 0]
        if not as_positions:
            holders = slot_table[b, found // slot_page_size].long()
            found = holders * slot_page_size + found % slot_page_size
            found = found.where(found >> 31 == 0, -1)
        results[b][chosen >= 0] = found.int()
    return results


def _best_positions(
    q: Tensor, keys: Tensor, scales: Tensor | None, weights: Tensor, starts: Tensor, ends: Tensor, k: int
) -> Tensor:
    """Logits are summed in float64, and rounded to float32 before they are ranked."""
    (rows, heads, _), count = q.shape, len(keys)
    keys, positions = keys.double(), torch.arange(count, device=q.device)
    chosen = torch.full((rows, k), -1, device=q.device)
    step = max(_MOST_PRODUCTS // max(heads * count, 1), 1)
    for part in (slice(first, first + step) for first in range(0, rows, step)):
        logits = ((q[part].double() @ keys.T).relu() * weights[part, :, None]).sum(1)
        logits = (logits if scales is None else logits * scales).float().double()
        # Below every float32 come -inf, then NaN, then the keys that a query does not see.
        seen = (starts[part, None] <= positions) & (positions < ends[part, None])
        ranks = logits.nan_to_num(nan=-1e200, neginf=-1e100).where(seen, -1e300)
        best = ranks.argsort(dim=1, descending=True, stable=True)[:, :k]
        best = best.where(seen.gather(1, best), count).sort().values
        chosen[part, :count] = best.where(best < count, -1)
    return chosen
