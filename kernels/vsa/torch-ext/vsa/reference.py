"""The same functions in plain, differentiable torch. They check nothing, and share no code with the kernels.

`precision` is the dtype of the arithmetic and the results. Blocks are selected in `selection_precision`, by default
q's dtype, because a selection made more exactly would differ near ties.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from fractions import Fraction

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

# Attention is dense and masked. It holds this many scores at a time, in backward too.
_MOST_SCORES = 1 << 25


def fused_block_mean(
    x: Tensor, variable_block_sizes: Tensor, block_elements: int, *, precision: torch.dtype = torch.float64
) -> Tensor:
    sums = x.unflatten(2, (len(variable_block_sizes), block_elements)).sum(3, dtype=_at_least_float32(precision))
    return (sums / variable_block_sizes.to(sums)[:, None]).to(precision)


def fused_topk_mask(scores: Tensor, topk: int) -> Tensor:
    # An ascending sort puts NaN last, if its sign is not set. Adding zero makes the two zeros equal.
    keys = torch.where(scores.isnan(), torch.nan, -scores.double() + 0.0)
    best = keys.argsort(dim=-1, stable=True)[..., :topk]
    return torch.zeros_like(scores, dtype=torch.bool).scatter(-1, best, True)


def _map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    mask = block_map.bool() if block_map.ndim == 4 else block_map.bool()[None]
    columns = mask.shape[3]
    indices = torch.arange(columns, device=mask.device).where(mask, columns).sort().values
    return indices.where(indices < columns, -1).int(), mask.sum(3).int()


def _attend_by_map(
    block: int, bshd: bool, q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor,
    *, precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    if bshd:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    real = (torch.arange(block, device=q.device) < variable_block_sizes.to(q.device, torch.int64)[:, None]).flatten()
    # The chunks' gradients are summed in these, which in 16 bits would add an error for each chunk.
    k, v = (x.to(_at_least_float32(precision)).where(real[:, None], 0) for x in (k, v))
    blocks = max(_MOST_SCORES // max(k.shape[:3].numel() * block, 1), 1)
    chunks = [
        checkpoint(_attend_densely, rows, k, v, mask, real, block, use_reentrant=False, preserve_rng_state=False)
        for rows, mask in zip(q.to(precision).split(blocks * block, 2), block_map.bool().split(blocks, -2), strict=True)
    ]
    out, lse = (torch.cat(parts, 2) for parts in zip(*chunks, strict=True))
    return out.transpose(1, 2) if bshd else out, lse


def _attend_densely(q: Tensor, k: Tensor, v: Tensor, mask: Tensor, real: Tensor, block: int) -> tuple[Tensor, Tensor]:
    allowed = (mask.repeat_interleave(block, -1) & real).repeat_interleave(block, -2)
    scores = (q @ k.to(q.dtype).mT / math.sqrt(q.shape[3])).where(allowed, -torch.inf)
    has_keys = allowed.any(-1, keepdim=True)
    scores = scores.where(has_keys, 0)
    lse = (scores.to(k.dtype).logsumexp(-1) / math.log(2)).where(has_keys[..., 0], -torch.inf)
    return (scores.softmax(-1) @ v.to(q.dtype)).where(has_keys, 0), lse


block_sparse_attn = functools.partial(_attend_by_map, 64, False)
block_sparse_attn_128 = functools.partial(_attend_by_map, 128, False)
block_sparse_attn_256 = functools.partial(_attend_by_map, 256, False)
block_sparse_attn_128_bshd = functools.partial(_attend_by_map, 128, True)
block_sparse_attn_256_bshd = functools.partial(_attend_by_map, 256, True)


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor,
    *, precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    mask = _index_to_map(q2k_idx, q2k_num, len(variable_block_sizes))
    return block_sparse_attn(q, k, v, mask, variable_block_sizes, precision=precision)


block_sparse_attn_triton = block_sparse_attn_from_indices


def _index_to_map(indices: Tensor, counts: Tensor, blocks: int) -> Tensor:
    indices = indices.long()
    listed = torch.arange(indices.shape[3], device=indices.device) < counts.long()[..., None]
    columns = indices.where(listed & (indices >= 0) & (indices < blocks), blocks)
    return listed.new_zeros((*counts.shape, blocks + 1)).scatter(3, columns, True)[..., :blocks]


def block_sparse_attn_varlen(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_q: Tensor, cu_seqlens_kv: Tensor,
    q2k_idx_list: Sequence[Tensor], q2k_num_list: Sequence[Tensor], variable_block_sizes_list: Sequence[Tensor],
    q_variable_block_sizes_list: Sequence[Tensor] | None = None, block_size: int = 64,
    *, precision: torch.dtype = torch.float64,
) -> Tensor:  # fmt: skip
    q, k, v = (x.to(precision) for x in (q, k, v))
    out = torch.zeros_like(q)
    for i, (indices, counts) in enumerate(zip(q2k_idx_list, q2k_num_list, strict=True)):
        full = [block_size] * counts.shape[2]
        q_sizes = full if q_variable_block_sizes_list is None else q_variable_block_sizes_list[i].tolist()
        queries = _consume(int(cu_seqlens_q[i]), int(cu_seqlens_q[i + 1]), q_sizes)
        keys = _consume(int(cu_seqlens_kv[i]), int(cu_seqlens_kv[i + 1]), variable_block_sizes_list[i].tolist())
        mask = _index_to_map(indices, counts, len(keys))
        own_q, own_k, own_v = (
            _tile(x.transpose(0, 1)[None], blocks, block_size) for x, blocks in ((q, queries), (k, keys), (v, keys))
        )
        result, _ = _attend_by_map(block_size, False, own_q, own_k, own_v, mask, _sizes(keys), precision=precision)
        tokens, slots = _tokens_and_slots(queries, block_size, q.device)
        out[tokens] = result[0].transpose(0, 1)[slots]
    return out


def _consume(start: int, end: int, sizes: Sequence[int]) -> list[range]:
    bounds = itertools.accumulate(sizes, initial=start)
    return [range(first, min(last, end)) for first, last in itertools.pairwise(bounds)]


def _sizes(blocks: Sequence[Sequence[int]]) -> Tensor:
    return torch.tensor([len(tokens) for tokens in blocks], dtype=torch.int64)


def _tokens_and_slots(blocks: Sequence[Sequence[int]], block: int, device: torch.device) -> tuple[Tensor, ...]:
    pairs = [(token, i * block + lane) for i, tokens in enumerate(blocks) for lane, token in enumerate(tokens)]
    return torch.tensor(pairs, dtype=torch.int64, device=device).view(-1, 2).unbind(1)


def _tile(x: Tensor, blocks: Sequence[Sequence[int]], block: int) -> Tensor:
    """Lay out each list of tokens as one block."""
    tokens, slots = _tokens_and_slots(blocks, block, x.device)
    padded = x.new_zeros((*x.shape[:2], len(blocks) * block, x.shape[3]))
    padded[:, :, slots] = x[:, :, tokens]
    return padded


def video_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, variable_block_sizes: Tensor, q_variable_block_sizes: Tensor, topk: int,
    block_size: int | Sequence[int] = 64, compress_attn_weight: Tensor | float | None = None,
    *, precision: torch.dtype = torch.float64, selection_precision: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    if isinstance(block_size, int):
        block = block_size if block_size in (64, 128, 256) else block_size**3
    else:
        block = math.prod(block_size)

    def scores_in(dtype: torch.dtype) -> Tensor:
        pooled_q = fused_block_mean(q, q_variable_block_sizes, block, precision=dtype)
        return pooled_q @ fused_block_mean(k, variable_block_sizes, block, precision=dtype).mT / q.shape[3] ** 0.5

    mask = fused_topk_mask(scores_in(selection_precision or q.dtype).detach(), topk)
    sparse, _ = _attend_by_map(block, False, q, k, v, mask, variable_block_sizes, precision=precision)
    coarse = scores_in(precision).softmax(-1) @ fused_block_mean(v, variable_block_sizes, block, precision=precision)
    coarse = coarse.repeat_interleave(block, 2)
    return sparse + (coarse if compress_attn_weight is None else coarse * compress_attn_weight)


def video_sparse_attn_bshd(
    q: Tensor, k: Tensor, v: Tensor, variable_block_sizes: Tensor, q_variable_block_sizes: Tensor, topk: int,
    block_size: int | Sequence[int] = 64, compress_attn_weight: Tensor | float | None = None,
    *, precision: torch.dtype = torch.float64, selection_precision: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    gate = compress_attn_weight.transpose(1, 2) if isinstance(compress_attn_weight, Tensor) else compress_attn_weight
    return video_sparse_attn(
        q, k, v, variable_block_sizes, q_variable_block_sizes, topk, block_size, gate,
        precision=precision, selection_precision=selection_precision,
    ).transpose(1, 2)  # fmt: skip


def video_sparse_self_attn(
    q: Tensor, k: Tensor, v: Tensor, variable_block_sizes: Tensor, topk: int, block_size: int | Sequence[int],
    compress_attn_weight: Tensor | float | None = None,
    *, precision: torch.dtype = torch.float64, selection_precision: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    return video_sparse_attn(
        q, k, v, variable_block_sizes, variable_block_sizes, topk, block_size, compress_attn_weight,
        precision=precision, selection_precision=selection_precision,
    )  # fmt: skip


def video_attention(
    q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], sparsity: float, gate: Tensor | float | None = None,
    tile_size: Sequence[int] = (4, 4, 4),
    *, precision: torch.dtype = torch.float64, selection_precision: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    raster, (t, h, w), block = torch.arange(math.prod(grid), device="cpu").view(*grid), tile_size, math.prod(tile_size)
    tiles = [tile.flatten().tolist() for a in raster.split(t, 0) for b in a.split(h, 1) for tile in b.split(w, 2)]
    topk = max(math.ceil((1 - Fraction(str(sparsity))) * len(tiles)), 1)
    q, k, v = (_tile(x, tiles, block) for x in (q, k, v))
    gate = _tile(gate, tiles, block) if isinstance(gate, Tensor) else gate
    out = video_sparse_attn(
        q, k, v, _sizes(tiles), _sizes(tiles), topk, block, gate,
        precision=precision, selection_precision=selection_precision,
    )  # fmt: skip
    tokens, slots = _tokens_and_slots(tiles, block, q.device)
    return out[:, :, slots[tokens.argsort()]]


def video_attention_bshd(
    q: Tensor, k: Tensor, v: Tensor, grid: Sequence[int], sparsity: float, gate: Tensor | float | None = None,
    tile_size: Sequence[int] = (4, 4, 4),
    *, precision: torch.dtype = torch.float64, selection_precision: torch.dtype | None = None,
) -> Tensor:  # fmt: skip
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    gate = gate.transpose(1, 2) if isinstance(gate, Tensor) else gate
    return video_attention(
        q, k, v, grid, sparsity, gate, tile_size, precision=precision, selection_precision=selection_precision
    ).transpose(1, 2)


def _at_least_float32(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
