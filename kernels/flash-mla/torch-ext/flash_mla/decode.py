"""FlashMLA's decode function, which is dense or sparse according to its arguments."""

import torch
from torch import Tensor

from ._ops import ops
from ._runtime import check_number, check_tensor
from .dense_decode import check_paged_keys
from .formats import PLAIN_DTYPES, check_head_dim, check_value_dim
from .metadata import FlashMLASchedMeta, check_reuse, record_use
from .sparse_decode import check_scope

_MAIN_NAMES = ("k_cache", "indices", "topk_length")
_EXTRA_NAMES = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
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
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Attend each query token to all of its request's cached tokens or, given `indices`, to the slots they name.

    Args:
        q: [b, s_q, h_q, d], with d 512 or 576. bfloat16, or float16 unless the cache is FP8.
        k_cache: [blocks, page_size, h_kv, d] in q's dtype; h_kv is 1 with `indices`. With `is_fp8_kvcache` and
            `indices`: uint8, int8 or float8_e4m3fn [blocks, page_size, 1, 656 if d is 576, else 584].
        block_table, cache_seqlens: int32 [b, max_blocks] and [b]. Ignored with `indices`.
        head_dim_v: must be 512.
        tile_scheduler_metadata, num_splits: the pair that `get_mla_metadata` returns.
        softmax_scale: multiplies every dot product; d ** -0.5 by default.
        causal: query j sees the tokens up to `length - s_q + j`. Must be False with `indices`.
        is_fp8_kvcache: has no effect without `indices`.
        indices: int32 [b, s_q, topk], each `block * page_size + row`. Entries outside the cache are skipped.
            The next five arguments need it.
        attn_sink: float32 [h_q]. Multiplies `out` by sigmoid(lse - sink) and changes nothing else.
        extra_k_cache, extra_indices_in_kvcache: more keys for the same softmax, in the same layout,
            with a page size and a top-k of their own.
        topk_length, extra_topk_length: int32 [b], the leading indices to keep, clamped to [0, topk].
        batch_invariant: makes a request's bits independent of the rest of its batch. Slower for small batches.

    Returns:
        `(out, lse)`: [b, s_q, h_q, 512] in q's dtype, and float32 [b, h_q, s_q], a natural logarithm.
        A token without valid keys gets 0 and +inf.
    """
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        given = type(tile_scheduler_metadata).__name__
        raise TypeError(f"tile_scheduler_metadata must come from get_mla_metadata(), got {given}")
    if num_splits is not None:
        raise ValueError(f"num_splits must be None, got {num_splits!r}")
    check_value_dim("head_dim_v", head_dim_v)
    dtypes = (torch.bfloat16,) if is_fp8_kvcache and indices is not None else PLAIN_DTYPES
    check_tensor("q", q, ("b", "s_q", "h_q", "d"), dtypes)
    batch, s_q, heads, head_dim = q.shape
    check_head_dim("q's last dimension", head_dim)
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    check_number("softmax_scale", scale)

    extras = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    topk = extra_page_size = extra_topk = None
    if indices is None:
        _refuse(("attn_sink", "topk_length", *_EXTRA_NAMES), (attn_sink, topk_length, *extras), "indices")
        check_paged_keys(q, k_cache, block_table, cache_seqlens)
        op = ops.dense_decode.default
        arguments: tuple[object, ...] = (block_table, cache_seqlens, float(scale), bool(causal))
    else:
        if causal:
            raise ValueError(f"causal must be False when indices are given, got {causal!r}")
        if attn_sink is not None:
            check_tensor("attn_sink", attn_sink, (heads,), (torch.float32,), q.device)
        k_cache = check_scope(_MAIN_NAMES, q, k_cache, indices, topk_length, is_fp8_kvcache)
        topk = indices.shape[2]
        if extra_k_cache is not None and extra_indices_in_kvcache is not None:
            extra_k_cache = check_scope(
                _EXTRA_NAMES, q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length, is_fp8_kvcache
            )
            extra_page_size, extra_topk = extra_k_cache.shape[1], extra_indices_in_kvcache.shape[2]
        else:
            _refuse(_EXTRA_NAMES, extras, "both extra_k_cache and extra_indices_in_kvcache")
        op = ops.sparse_decode.default
        arguments = (indices, topk_length, extra_k_cache, *extras[1:], float(scale), attn_sink)

    _blocks, page_size, kv_heads, _width = k_cache.shape
    config = FlashMLASchedMeta.Config(
        batch, s_q, heads, page_size, kv_heads, bool(causal), bool(is_fp8_kvcache), topk, extra_page_size, extra_topk
    )
    check_reuse(tile_scheduler_metadata, config)
    out, lse = op(q, k_cache, *arguments, bool(batch_invariant))
    record_use(tile_scheduler_metadata, config, q.device)
    return out, lse.transpose(1, 2)


def _refuse(names: tuple[str, ...], values: tuple[object, ...], needed: str) -> None:
    for name, value in zip(names, values, strict=True):
        if value is not None:
            raise ValueError(f"got {name}, which needs {needed}")
