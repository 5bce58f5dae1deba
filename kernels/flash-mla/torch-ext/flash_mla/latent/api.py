"""FlashMLA's sparse prefill, and its decode function, which is dense or sparse according to its arguments."""

from torch import Tensor

from .._runtime import checked_flag
from .calls import DenseDecode, Prefill, SparseDecode, check_value_dim, refuse_any
from .metadata import FlashMLASchedMeta, config_of, is_reusable, record_use, refuse_reuse
from .op import DENSE_DECODE, PREFILL, SPARSE_DECODE

_SPARSE_ONLY = ("attn_sink", "topk_length", "extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> list[Tensor]:
    """Attend each query token to the keys that its indices name. A key's first 512 channels are its value.

    `out` and `lse` are differentiable in q, kv and attn_sink. kv's gradient is summed by atomics, in no fixed order.

    Args:
        q: bfloat16 or float16 [s_q, h_q, d], with d 512 or 576.
        kv: [s_kv, 1, d], in q's dtype.
        indices: int32 [s_q, 1, topk]. Entries outside [0, s_kv) are skipped; repeats count repeatedly.
        sm_scale: multiplies every dot product.
        d_v: must be 512.
        attn_sink: float32 [h_q]. Multiplies `out` by sigmoid(lse - sink) and changes nothing else.
        topk_length: int32 [s_q], the leading indices to keep for each token, clamped to [0, topk].

    Returns:
        `[out, max_logits, lse]`: [s_q, h_q, 512] in q's dtype, then float32 [s_q, h_q] twice, in natural
        logarithms. A token without valid keys gets 0, -inf and +inf.
    """
    check_value_dim("d_v", d_v)
    return PREFILL(Prefill(q, kv, indices, sm_scale, attn_sink, topk_length))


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
    cache_leftpad: Tensor | None = None,
    k_rope_cache: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attend each query token to all of its request's cached tokens or, given `indices`, to the slots they name.

    Args:
        q: [b, s_q, h_q, d], with d 512 or 576. bfloat16, or float16 unless the cache is FP8.
        k_cache: [blocks, page_size, h_kv, d] in q's dtype; h_kv is 1 with `indices`. With `is_fp8_kvcache` and
            `indices`: uint8, int8 or float8_e4m3fn, shaped as by `allocate_k_cache(blocks, page_size, d)`.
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
        cache_leftpad: int32 [b], the leading tokens to skip, which `cache_seqlens` counts too. Not with `indices`.
        k_rope_cache: [blocks, page_size, h_kv, 64], the last channels of 16-bit keys whose first 512 are `k_cache`.
            Not with an extra cache.

    Returns:
        `(out, lse)`: [b, s_q, h_q, 512] in q's dtype, and float32 [b, h_q, s_q], a natural logarithm.
        A token without valid keys gets 0 and +inf.
    """
    metadata = tile_scheduler_metadata
    is_foreign = not isinstance(metadata, FlashMLASchedMeta)
    if is_foreign and not hasattr(metadata, "have_initialized"):
        raise TypeError(f"tile_scheduler_metadata must come from get_mla_metadata(), got {type(metadata).__name__}")
    if num_splits is not None:
        raise ValueError(f"num_splits must be None, got {num_splits!r}")
    check_value_dim("head_dim_v", head_dim_v)
    causal, is_fp8 = checked_flag("causal", causal), checked_flag("is_fp8_kvcache", is_fp8_kvcache)
    invariant = checked_flag("batch_invariant", batch_invariant)

    call: DenseDecode | SparseDecode
    extra = (extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
    if indices is None:
        if not (attn_sink is topk_length is extra_k_cache is extra_indices_in_kvcache is extra_topk_length is None):
            refuse_any(_SPARSE_ONLY, (attn_sink, topk_length, *extra), "indices")
        decode = DENSE_DECODE
        call = DenseDecode(
            q, k_cache, block_table, cache_seqlens, softmax_scale, causal, invariant, cache_leftpad, k_rope_cache
        )
    elif causal:
        raise ValueError("causal must be False when indices are given, got True")
    elif cache_leftpad is not None:
        raise ValueError("got cache_leftpad, which needs indices to be None")
    else:
        decode = SPARSE_DECODE
        call = SparseDecode(
            q, k_cache, indices, topk_length, *extra, softmax_scale, attn_sink, is_fp8, invariant, k_rope_cache
        )

    if is_foreign:  # an installed FlashMLA's, left as it is, since that library may get the next call
        return decode(call)
    config = config_of(q, k_cache, causal, is_fp8, indices, extra_k_cache, extra_indices_in_kvcache)
    if not metadata.have_initialized:
        results = decode(call)
        record_use(metadata, config, results[1])
        return results
    if not is_reusable(metadata, config):
        call.checked()  # a fault of the call's own is named first
        refuse_reuse(metadata, config)
    return decode(call)
