"""The same functions in plain torch, for any device. They share only the formats' records, and how one is chosen.

The attention functions take one more keyword, `precision`: the dtype of their arithmetic and of all their results.
"""

import math
from collections.abc import Callable
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .cache.formats import FORMATS, Format
from .cache.recognition import decoded_format, extra_format, implied_by_tensor_metadata
from .cache.reference import append_k_cache, dequantize_k_cache, quantize_k_cache, read_slots  # noqa: F401

# Tokens are taken a few at a time, so that the gathered keys and the scores stay near this many elements.
_CHUNK_ELEMENTS = 1 << 25
# Autograd would otherwise keep every chunk.
_recomputed = partial(checkpoint, use_reentrant=False, preserve_rng_state=False)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    *,
    out: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
    precision: torch.dtype = torch.float64,
) -> list[Any]:
    slots = indices[:, 0]
    valid = _valid(indices, len(kv), topk_length)[:, 0]

    def gather(tokens: slice) -> Tensor:
        return _gather(lambda chosen: kv[chosen, 0], slots[tokens], valid[tokens])

    result, *statistics = _attend(q, gather, valid, sm_scale, d_v, attn_sink, precision)
    if return_log2_lse is None:
        return [_written(result, out), *statistics]
    return [_written(result, out), *(x / math.log(2) if return_log2_lse else None for x in statistics)]


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: object,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool | None = None,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    cache_leftpad: Tensor | None = None,
    k_rope_cache: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
    use_legacy: bool = False,
    kv_format: str | None = None,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
    precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    extra = {"extra_k_cache": extra_k_cache, "extra_indices_in_kvcache": extra_indices_in_kvcache}
    if any(part is None for part in extra.values()):
        _refuse("both extra_k_cache and extra_indices_in_kvcache", **extra, extra_topk_length=extra_topk_length)
    if k_rope_cache is not None:
        k_cache = torch.cat([k_cache, k_rope_cache], dim=3)
    if indices is None:
        _refuse("indices", attn_sink=attn_sink, topk_length=topk_length, kv_format=kv_format, **extra)
        if descale_q is not None and descale_k is not None:
            q, k_cache = (x.view(torch.float8_e4m3fn).bfloat16() for x in (q, k_cache))
            scale *= descale_q.item() * descale_k.item()
        assert block_table is not None and cache_seqlens is not None
        leftpad = torch.zeros_like(cache_seqlens) if cache_leftpad is None else cache_leftpad
        result, lse = _decode_densely(
            q, k_cache, block_table, leftpad, cache_seqlens, head_dim_v, scale, causal, precision
        )
        return _written(result if descale_k is None else result * descale_k.item(), out), lse
    _refuse("indices to be None", cache_leftpad=cache_leftpad, descale_q=descale_q, descale_k=descale_k)
    if causal:
        raise ValueError(f"causal must be False when indices are given, got {causal!r}")
    if kv_format is None and isinstance(tile_scheduler_metadata, Tensor):
        kv_format = implied_by_tensor_metadata(k_cache)
    formats = _formats(k_cache, extra_k_cache, q.shape[-1], kv_format, use_legacy)
    given = ((k_cache, indices, topk_length), (extra_k_cache, extra_indices_in_kvcache, extra_topk_length))
    scopes = [
        (
            partial(read_slots, cache, stored),
            slots.flatten(0, 1),
            _valid(slots, cache.shape[:2].numel(), lengths).flatten(0, 1),
        )
        for stored, (cache, slots, lengths) in zip(formats, given, strict=True)
        if cache is not None and slots is not None
    ]

    def gather(tokens: slice) -> Tensor:
        keys = [_gather(read, slots[tokens], valid[tokens]) for read, slots, valid in scopes]
        return torch.cat(keys, dim=1)

    valid = torch.cat([valid for _, _, valid in scopes], dim=1)
    result, _, lse = _attend(q.flatten(0, 1), gather, valid, scale, head_dim_v, attn_sink, precision)
    return _written(result.unflatten(0, q.shape[:2]), out), lse.unflatten(0, q.shape[:2]).transpose(1, 2)


def flash_mla_with_kvcache_fp8(
    q: Tensor, k_cache: Tensor, block_table: Tensor, cache_seqlens: Tensor, head_dim_v: int,
    tile_scheduler_metadata: Tensor, num_splits: Tensor, softmax_scale: float | None = None, causal: bool = False,
    descale_q: Tensor | None = None, descale_k: Tensor | None = None, *, precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    given = (q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale)
    return flash_mla_with_kvcache(*given, causal, descale_q=descale_q, descale_k=descale_k, precision=precision)


def flash_attn_varlen_func(
    q: Tensor, k: Tensor, v: Tensor, cu_seqlens_qo: Tensor, cu_seqlens_kv: Tensor, max_seqlen_qo: int,
    max_seqlen_kv: int, dropout_p: float = 0.0, softmax_scale: float | None = None, causal: bool = False,
    deterministic: bool = False, is_varlen: bool = True, *, precision: torch.dtype = torch.float64,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, got {dropout_p!r}")
    q_offsets, kv_offsets = cu_seqlens_qo.tolist(), cu_seqlens_kv.tolist()
    # The tokens before the first sequence and after the last attend to nothing.
    counts = [end - start for start, end in pairwise([0, *q_offsets, len(q)])]
    lengths = [0, *(end - start for start, end in pairwise(kv_offsets)), 0]
    # Neighbours of one size go as a batch, or thousands of short sequences would take minutes.
    runs = [(len(list(run)), *sizes) for sizes, run in groupby(zip(counts, lengths, strict=True))]
    queries = _batches(q, [(batch, count) for batch, count, _ in runs])
    keys, values = (
        _batches(x[kv_offsets[0] : kv_offsets[-1]], [(batch, length) for batch, _, length in runs]) for x in (k, v)
    )
    results = [_attend_alike(*each, scale, causal, precision) for each in zip(queries, keys, values, strict=True)]
    return torch.cat([out for out, _ in results]), torch.cat([lse for _, lse in results])


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, head_dim_qk: int, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    q, k, v = qkv.tensor_split([head_dim_qk, 2 * head_dim_qk], dim=2)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)


def flash_attn_varlen_kvpacked_func(
    q: Tensor, kv: Tensor, cu_seqlens_qo: Tensor, cu_seqlens_kv: Tensor, max_seqlen_qo: int, max_seqlen_kv: int,
    head_dim_qk: int, *args: Any, **kwargs: Any,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    k, v = kv.tensor_split([head_dim_qk], dim=2)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv, *args, **kwargs)


def _written(result: Tensor, out: Tensor | None) -> Tensor:
    return result if out is None else out.copy_(result)


def _refuse(needed: str, **arguments: object) -> None:
    for name, value in arguments.items():
        if value is not None:
            raise ValueError(f"got {name}, which needs {needed}")


def _formats(
    cache: Tensor, extra_cache: Tensor | None, head_dim: int, kv_format: str | None, use_legacy: bool
) -> tuple[Format | None, Format | None]:
    if cache.element_size() > 1:
        _refuse("a quantised k_cache", kv_format=kv_format)
        return None, None
    main = decoded_format(cache, kv_format, head_dim, use_legacy)
    return FORMATS[main], None if extra_cache is None else FORMATS[extra_format(extra_cache, main)]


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
    _count, heads, head_dim = q.shape
    step = max(1, _CHUNK_ELEMENTS // max((valid.shape[1] + heads) * head_dim, 1))

    def attend_chunk(queries: Tensor, tokens: slice) -> list[Tensor]:
        keys = gather(tokens).to(precision)
        scores = queries.to(precision) @ keys.mT * scale
        out, top, lse = _softmax_sum(scores, valid[tokens, None], keys[..., :value_dim])
        keyless = ~valid[tokens].any(dim=1, keepdim=True)
        if sink is not None:
            out = out * torch.sigmoid(lse.masked_fill(keyless, 0) - sink.to(precision))[..., None]
        return [out, top, lse.masked_fill(keyless, math.inf)]

    chunks = [_recomputed(attend_chunk, part, slice(n * step, (n + 1) * step)) for n, part in enumerate(q.split(step))]
    return [torch.cat(results) for results in zip(*chunks, strict=True)]


def _softmax_sum(scores: Tensor, visible: Tensor, values: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The output, the largest score and the log-sum-exp: 0, -inf and -inf for a row that sees nothing."""
    keyless = ~visible.any(dim=-1, keepdim=True)
    scores = scores.masked_fill(~visible, -math.inf)
    top = torch.nn.functional.pad(scores.detach(), (0, 1), value=-math.inf).amax(dim=-1)
    scores = scores.masked_fill(keyless, 0)  # or their gradients would be NaN
    out = scores.softmax(dim=-1).masked_fill(keyless, 0) @ values
    return out, top, scores.logsumexp(dim=-1).masked_fill(keyless[..., 0], -math.inf)


def _batches(x: Tensor, shapes: list[tuple[int, int]]) -> list[Tensor]:
    parts = x.split([math.prod(shape) for shape in shapes])
    return [part.unflatten(0, shape) for part, shape in zip(parts, shapes, strict=True)]


def _attend_alike(
    q: Tensor, k: Tensor, v: Tensor, scale: float, causal: bool, precision: torch.dtype
) -> tuple[Tensor, Tensor]:
    """All are [sequences, tokens, heads, channels]. The results' sequences are packed again."""
    (batch, count, heads, _), (_, length, kv_heads, _) = q.shape, k.shape
    visible = torch.ones(count, length, dtype=torch.bool, device=q.device).tril(length - count if causal else length)

    def attend_heads(queries: Tensor, keys: Tensor, values: Tensor) -> tuple[Tensor, Tensor]:
        """[KV heads, heads of each, tokens, channels], and [KV heads, tokens, channels]."""
        scores = (queries.flatten(1, 2) @ keys.mT * scale).view(*queries.shape[:3], length)
        out, _, lse = _softmax_sum(scores, visible, values[:, None])
        return out.flatten(0, 1), lse.flatten(0, 1)

    group, step = heads // kv_heads, max(1, _CHUNK_ELEMENTS // max(count * length, 1))
    q, k, v = (x.to(precision).transpose(1, 2).flatten(0, 1) for x in (q, k, v))
    by_kv_head = (x.split(max(step // max(group, 1), 1)) for x in (q.unflatten(0, (len(k), group)), k, v))
    chunks = [
        _recomputed(attend_heads, queries, keys, values)
        for grouped, keys, values in zip(*by_kv_head, strict=True)
        for queries in grouped.split(step, dim=1)
    ]
    out, lse = (
        torch.cat(parts).unflatten(0, (batch, heads)).transpose(1, 2).flatten(0, 1)
        for parts in zip(*chunks, strict=True)
    )
    return out, lse


def _decode_densely(
    q: Tensor, cache: Tensor, table: Tensor, leftpad: Tensor, lengths: Tensor, value_dim: int, scale: float,
    causal: bool, precision: torch.dtype,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    out = q.new_empty((*q.shape[:3], value_dim), dtype=precision)
    lse = q.new_empty(q.shape[:3], dtype=precision)
    page_size = cache.shape[1]
    for request, (skipped, length) in enumerate(zip(leftpad.tolist(), lengths.tolist(), strict=True)):
        positions = torch.arange(min(max(length, 0), table.shape[1] * page_size), device=q.device)[max(skipped, 0) :]
        pages = table[request, positions // page_size].long()
        cached = (pages >= 0) & (pages < len(cache))
        keys = cache.new_zeros((len(positions), *cache.shape[2:]))
        keys[cached] = cache[pages[cached], positions[cached] % page_size]
        tensors = q[request, None], keys[None], keys[None, ..., :value_dim]
        out[request], lse[request] = _attend_alike(*tensors, scale, causal, precision)
    return out, lse.masked_fill(lse == -math.inf, math.inf).transpose(1, 2)
