"""The same functions in plain torch, for any device. They share no code with the kernels and check no arguments.

The attention functions take one more keyword, `precision`: the dtype of their arithmetic and of all their results.
"""

import math
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

# Tokens are taken a few at a time, so that the gathered keys and the scores stay near this many elements.
_CHUNK_ELEMENTS = 1 << 25


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> list[Tensor]:
    slots = indices[:, 0]
    valid = _valid(indices, len(kv), topk_length)[:, 0]

    def gather(tokens: slice) -> Tensor:
        return _gather(lambda chosen: kv[chosen, 0], slots[tokens], valid[tokens])

    return _attend(q, gather, valid, sm_scale, d_v, attn_sink, precision)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    if indices is None:
        raise NotImplementedError("dense decode (indices=None) is not implemented")
    given = ((k_cache, indices, topk_length), (extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    scopes = [
        (cache, slots.flatten(0, 1), _valid(slots, cache.shape[0] * cache.shape[1], lengths).flatten(0, 1))
        for cache, slots, lengths in given
        if cache is not None and slots is not None
    ]

    def gather(tokens: slice) -> Tensor:
        keys = [_gather(partial(_read_slots, cache), slots[tokens], valid[tokens]) for cache, slots, valid in scopes]
        return torch.cat(keys, dim=1)

    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    valid = torch.cat([valid for _, _, valid in scopes], dim=1)
    out, _, lse = _attend(q.flatten(0, 1), gather, valid, scale, head_dim_v, attn_sink, precision)
    return out.unflatten(0, q.shape[:2]), lse.unflatten(0, q.shape[:2]).transpose(1, 2)


def quantize_k_cache(k: Tensor) -> Tensor:
    blocks, page_size, _, head_dim = k.shape
    cache = k.new_zeros((blocks, page_size, 1, 656 if head_dim == 576 else 584), dtype=torch.uint8)
    append_k_cache(cache, k.flatten(0, 1), torch.arange(blocks * page_size, device=k.device))
    return cache


def append_k_cache(k_cache: Tensor, k: Tensor, slots: Tensor) -> None:
    page_size, is_v32 = k_cache.shape[1], k_cache.shape[3] == 656
    inside = (slots >= 0) & (slots < len(k_cache) * page_size)
    keys, slots = k[inside, 0], slots[inside].long()
    groups = keys[:, :-64].float().unflatten(1, (4, 128) if is_v32 else (7, 64))
    # frexp is exact where a GPU's log2, and its division by a constant, are not.
    mantissas, exponents = torch.frexp(groups.abs().amax(dim=2))
    exponents = torch.where(mantissas == 0, -13, exponents - 9 + (mantissas > 448 / 512).int()).clamp(min=-13)
    scale_bytes = (exponents + 127).to(torch.uint8)
    scales = _powers_of_two(scale_bytes)
    fields = (
        (groups / scales[:, :, None]).flatten(1).to(torch.float8_e4m3fn),
        scales if is_v32 else torch.nn.functional.pad(scale_bytes, (0, 1)),
        keys[:, -64:].contiguous(),
    )
    for place, field in zip(_fields(k_cache), fields, strict=True):
        place[slots // page_size, slots % page_size] = field.view(torch.uint8)


def dequantize_k_cache(k_cache: Tensor) -> Tensor:
    blocks, page_size = k_cache.shape[:2]
    keys = _read_slots(k_cache, torch.arange(blocks * page_size, device=k_cache.device))
    return keys.view(blocks, page_size, 1, keys.shape[1])


def _fields(cache: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Byte views [blocks, page_size, bytes] of the codes, the scales and the RoPE values."""
    records = cache.view(torch.uint8)[:, :, 0]
    if records.shape[2] == 656:
        return records[..., :512], records[..., 512:528], records[..., 528:]
    page_size, pages = records.shape[1], records.flatten(1)
    records = pages[:, : 576 * page_size].unflatten(1, (page_size, 576))
    return records[..., :448], pages[:, 576 * page_size :].unflatten(1, (page_size, 8)), records[..., 448:]


def _powers_of_two(e8m0: Tensor) -> Tensor:
    table = [2.0 ** (byte - 127) for byte in range(255)] + [math.nan]
    return torch.tensor(table, dtype=torch.float32, device=e8m0.device)[e8m0.long()]


def _read_slots(cache: Tensor, slots: Tensor) -> Tensor:
    page_size = cache.shape[1]
    codes, scales, rope = (field[slots // page_size, slots % page_size] for field in _fields(cache))
    scales = scales.view(torch.float32) if cache.shape[3] == 656 else _powers_of_two(scales[:, :7])
    groups = codes.view(torch.float8_e4m3fn).float().unflatten(1, (scales.shape[1], -1))
    return torch.cat([(groups * scales[:, :, None]).flatten(1).bfloat16(), rope.view(torch.bfloat16)], dim=1)


def _valid(indices: Tensor, capacity: int, lengths: Tensor | None) -> Tensor:
    valid = (indices >= 0) & (indices.long() < capacity)
    if lengths is not None:
        valid &= torch.arange(indices.shape[2], device=indices.device) < lengths[:, None, None]
    return valid


def _gather(read: Callable[[Tensor], Tensor], slots: Tensor, valid: Tensor) -> Tensor:
    """Keys [tokens, topk, d], zero where invalid."""
    found = read(slots[valid].long())
    keys = found.new_zeros((*slots.shape, found.shape[1]))
    keys[valid] = found
    return keys


def _attend(
    q: Tensor,
    gather: Callable[[slice], Tensor],
    valid: Tensor,
    scale: float,
    value_dim: int,
    sink: Tensor | None,
    precision: torch.dtype,
) -> list[Tensor]:
    count, heads, head_dim = q.shape
    out = q.new_zeros((count, heads, value_dim), dtype=precision)
    max_logits = q.new_full((count, heads), -math.inf, dtype=precision)
    lse = torch.full_like(max_logits, math.inf)
    if valid.shape[1] == 0:
        return [out, max_logits, lse]
    step = max(1, _CHUNK_ELEMENTS // ((valid.shape[1] + heads) * head_dim))
    for first in range(0, count, step):
        tokens = slice(first, first + step)
        keys = gather(tokens).to(precision)
        scores = (q[tokens].to(precision) @ keys.mT * scale).masked_fill(~valid[tokens, None], -math.inf)
        keyless = ~valid[tokens].any(dim=1, keepdim=True)
        max_logits[tokens] = scores.amax(dim=2)
        lse[tokens] = scores.logsumexp(dim=2).masked_fill(keyless, math.inf)
        values = scores.softmax(dim=2) @ keys[..., :value_dim]
        if sink is not None:
            values = values * torch.sigmoid(lse[tokens] - sink.to(precision))[..., None]
        out[tokens] = values.masked_fill(keyless[..., None], 0)
    return [out, max_logits, lse]
