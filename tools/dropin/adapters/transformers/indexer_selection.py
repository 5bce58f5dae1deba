"""From a DSA layer's queries and keys to its indices.

Transformers caches a request's keys with no padding between them, so each query sees one range. The indexer chooses
ranks in it, and the mask's running counts turn those into positions in the attention's cache.
"""

from typing import Any

import torch
from torch import Tensor

from ...cached import load
from .indexer_inputs import Inputs

_INDEXER = load("indexer")
# Up to here a step is bound by reading the keys, and beyond it by multiplying.
_MOST_DECODED = 8
# 512 MiB of float32.
_MOST_PRODUCTS = 2**27


def select(layer: Any, inputs: Inputs, fp8: bool) -> Tensor:
    """int32 [batch, tokens, most indices], with -1 for none."""
    q, keys, weights, mask, cache, pools = inputs
    tokens, budget = q.shape[1], layer.index_topk
    if cache is not None:
        pooling = {} if pools is None else {"group_size": pools.size, "tail": pools.tail, "groups": pools.members}
        keys = cache.update_compressed_states(keys, layer.layer_idx, mask, tokens, **pooling)

    counts = torch.atleast_2d(mask).int()
    increments = counts[:, -tokens - 1 :].diff(dim=1)
    # Padding sees nothing, and a jump in the counts begins a packed sequence.
    seen = counts[:, -tokens:].masked_fill(increments == 0, 0)
    first = torch.where(increments > 1, seen - 1, 0).cummax(dim=1).values
    if pools is None:
        return _positions(_choose(q, keys, weights, first, seen, budget, fp8), counts)

    size, whole_pools = pools.size, seen // pools.size
    if not pools.as_tokens:
        return _choose(q, keys, weights, torch.zeros_like(first), whole_pools, budget, fp8)
    chosen = _choose(q, keys, weights, first // size, whole_pools, budget // size, fp8)
    members = torch.arange(size, dtype=torch.int32, device=q.device)
    ranks = (chosen[..., None] * size + members).flatten(2).clamp_min(-1)
    if pools.with_tail:
        tail = whole_pools[..., None] * size + members[:-1]
        ranks = torch.cat((ranks, tail.masked_fill(tail >= seen[..., None], -1)), dim=2)
    return _positions(ranks, counts)


def _choose(q: Tensor, keys: Tensor, weights: Tensor, first: Tensor, stop: Tensor, k: int, fp8: bool) -> Tensor:
    (batch, tokens), length = q.shape[:2], keys.shape[1]
    if k == 0 or length == 0:
        return first.new_full((batch, tokens, k), -1)
    is_step = tokens <= _MOST_DECODED
    if (q.dtype == torch.float32 or q.dtype != keys.dtype) and (is_step or not fp8):
        return _choose_in_float32(q, keys, weights, first, stop, k)
    if is_step:
        return _INDEXER.select_paged_keys(q, keys, weights, stop, None, k, first_keys=first, as_positions=True)

    bases = torch.arange(batch, dtype=torch.int32, device=q.device)[:, None] * length
    ranges = ((bases + first).flatten(), (bases + stop.clamp_max(length)).flatten())
    q, weights = q.flatten(0, 1), weights.flatten(0, 1)
    kv: Any = keys.flatten(0, 1)
    if fp8:
        (q, q_scales), kv = in_fp8(q), in_fp8(kv)
        weights = weights * q_scales
    chosen = _INDEXER.select_keys(q, kv, weights, *ranges, k, max_seqlen_k=length, offsets=first.flatten())
    return chosen.view(batch, tokens, k)


def _choose_in_float32(q: Tensor, keys: Tensor, weights: Tensor, first: Tensor, stop: Tensor, k: int) -> Tensor:
    """The indexer's logits take no float32, and rounding would change the choice. So torch scores, a part at a time."""
    (batch, _, heads, _), length = q.shape, keys.shape[1]
    columns, chosen = keys.float().mT, []
    tokens_at_once = max(_MOST_PRODUCTS // (batch * heads * length), 1)
    for rows, shares, starts, stops in zip(
        *(x.split(tokens_at_once, 1) for x in (q, weights, first, stop)), strict=True
    ):
        products = (rows.flatten(1, 2).float() @ columns).relu_().unflatten(1, (-1, heads))
        scores, starts = (shares[:, :, None] @ products).view(-1, length), starts.flatten()
        ranks = _INDEXER.top_k_ragged_transform(scores, starts, stops.flatten() - starts, k, row_starts=starts)
        chosen.append(ranks.view(batch, -1, k))
    return torch.cat(chosen, dim=1)


def in_fp8(vectors: Tensor) -> tuple[Tensor, Tensor]:
    """With a scale for each that is a power of two, as the servers have it. Dividing by that is exact."""
    largest = torch.linalg.vector_norm(vectors, torch.inf, dim=-1).float().clamp_min(1e-4)
    scales = (largest / torch.finfo(torch.float8_e4m3fn).max).log2().ceil().exp2()
    return (vectors / scales[..., None]).to(torch.float8_e4m3fn), scales


def _positions(ranks: Tensor, counts: Tensor) -> Tensor:
    """A static cache's counts begin below zero, by as many as it has free places."""
    found = torch.searchsorted(counts, ranks.flatten(1), right=True, out_int32=True)
    return found.view_as(ranks) + (counts[0, 0] - 1)
