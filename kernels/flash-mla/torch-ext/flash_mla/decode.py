"""Sparse decode: attention over chosen slots of one or two paged FP8 caches."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_number, check_tensor
from .attention import attend
from .formats import VALUE_DIM, cache_bytes, check_head_dim, check_value_dim
from .metadata import FlashMLASchedMeta, check_reuse, record_use
from .scope import KeyScope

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
) -> tuple[Tensor, Tensor]:
    """Attend each query token to the cache slots that its indices name.

    Args:
        q: bfloat16 [b, s_q, h_q, d], with d 512 or 576.
        k_cache: uint8, int8 or float8_e4m3fn [blocks, page_size, 1, 656 if d is 576, else 584].
        block_table, cache_seqlens: ignored, since `indices` address the cache directly.
        head_dim_v: must be 512.
        tile_scheduler_metadata, num_splits: the pair that `get_mla_metadata` returns.
        softmax_scale: multiplies every dot product; d ** -0.5 by default.
        causal: must be False.
        is_fp8_kvcache: must be True.
        indices: int32 [b, s_q, topk], each `block * page_size + row`. Entries outside the cache are skipped.
        attn_sink: float32 [h_q]. Multiplies `out` by sigmoid(lse - sink) and changes nothing else.
        extra_k_cache, extra_indices_in_kvcache: more keys for the same softmax, in the same layout,
            with a page size and a top-k of their own.
        topk_length, extra_topk_length: int32 [b], the leading indices to keep, clamped to [0, topk].

    Returns:
        `(out, lse)`: bfloat16 [b, s_q, h_q, 512] and float32 [b, h_q, s_q], a natural logarithm.
        A token without valid keys gets 0 and +inf.
    """
    if indices is None:
        raise NotImplementedError("dense decode (indices=None) is not implemented; pass indices into an FP8 cache")
    if not isinstance(tile_scheduler_metadata, FlashMLASchedMeta):
        given = type(tile_scheduler_metadata).__name__
        raise TypeError(f"tile_scheduler_metadata must come from get_mla_metadata(), got {given}")
    if num_splits is not None:
        raise ValueError(f"num_splits must be None, got {num_splits!r}")
    if causal:
        raise ValueError(f"causal must be False when indices are given, got {causal!r}")
    if not is_fp8_kvcache:
        raise ValueError(f"is_fp8_kvcache must be True when indices are given, got {is_fp8_kvcache!r}")
    check_value_dim("head_dim_v", head_dim_v)
    check_tensor("q", q, ("b", "s_q", "h_q", "d"), (torch.bfloat16,))
    batch, s_q, heads, head_dim = q.shape
    check_head_dim("q's last dimension", head_dim)
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    check_number("softmax_scale", scale)
    if attn_sink is not None:
        check_tensor("attn_sink", attn_sink, (heads,), (torch.float32,), q.device)

    k_cache = _check_scope(_MAIN_NAMES, q, k_cache, indices, topk_length)
    extra_page_size = extra_topk = None
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        extra_k_cache = _check_scope(_EXTRA_NAMES, q, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
        extra_page_size, extra_topk = extra_k_cache.shape[1], extra_indices_in_kvcache.shape[2]
    else:
        for name, value in zip(_EXTRA_NAMES, (extra_k_cache, extra_indices_in_kvcache, extra_topk_length), strict=True):
            if value is not None:
                raise ValueError(f"got {name}, which needs both extra_k_cache and extra_indices_in_kvcache")

    config = FlashMLASchedMeta.Config(
        batch, s_q, heads, k_cache.shape[1], 1, False, True, indices.shape[2], extra_page_size, extra_topk
    )
    check_reuse(tile_scheduler_metadata, config)
    out, lse = ops.sparse_decode.default(
        q, k_cache, indices, topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length,
        float(scale), attn_sink,
    )  # fmt: skip
    record_use(tile_scheduler_metadata, config, q.device)
    return out, lse.transpose(1, 2)


def _check_scope(
    names: tuple[str, str, str], q: Tensor, cache: Tensor, indices: Tensor, lengths: Tensor | None
) -> Tensor:
    """Check one cache with its indices and lengths, and return the cache as uint8."""
    cache_name, indices_name, lengths_name = names
    batch, s_q, _heads, _head_dim = q.shape
    check_tensor(indices_name, indices, (batch, s_q, "topk"), (torch.int32,), q.device)
    if lengths is not None:
        check_tensor(lengths_name, lengths, (batch,), (torch.int32,), q.device)
    return cache_bytes(cache_name, cache, q)


torch.library.define(
    add_op_namespace_prefix("sparse_decode"),
    "(Tensor q, Tensor cache, Tensor indices, Tensor? lengths,"
    " Tensor? extra_cache, Tensor? extra_indices, Tensor? extra_lengths, float scale, Tensor? sink)"
    " -> (Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("sparse_decode"))
def _allocate_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, s_q, heads, _head_dim = q.shape
    return q.new_empty((batch, s_q, heads, VALUE_DIM)), q.new_empty((batch, s_q, heads), dtype=torch.float32)


@torch.library.impl(add_op_namespace_prefix("sparse_decode"), "default")
def _sparse_decode(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    extra_cache: Tensor | None,
    extra_indices: Tensor | None,
    extra_lengths: Tensor | None,
    scale: float,
    sink: Tensor | None,
) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_outputs(q)
    scopes: tuple[KeyScope, ...] = (KeyScope(cache, indices, lengths),)
    if extra_cache is not None and extra_indices is not None:
        scopes += (KeyScope(extra_cache, extra_indices, extra_lengths),)
    attend(q, scopes, scale, sink, out, None, lse)
    return out, lse
