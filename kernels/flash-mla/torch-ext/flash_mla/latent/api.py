"""FlashMLA's sparse prefill, and its decode function, which is dense or sparse according to its arguments."""

from typing import Any

from torch import Tensor

from .._runtime import UnsupportedError, checked_flag
from ..cache.formats import FP8_DTYPES
from ..cache.recognition import implied_by_tensor_metadata
from .calls import DenseDecode, Prefill, SparseDecode, check_value_dim, refuse_any
from .metadata import FlashMLASchedMeta, check_tensor_metadata, config_of, is_reusable, record_use, refuse_reuse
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
    *,
    out: Tensor | None = None,
    use_legacy: bool = False,
    return_log2_lse: bool | None = None,
) -> list[Any]:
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
        out: [s_q, h_q, 512] in q's dtype, to be written and returned. It may be a slice of heads. Not with gradients.
        use_legacy: has no effect, since one kernel does the work of both of SGLang's.
        return_log2_lse: True gives `max_logits` and `lse` in base 2, and False gives None for both.

    Returns:
        `[out, max_logits, lse]`: [s_q, h_q, 512] in q's dtype, then float32 [s_q, h_q] twice, in natural
        logarithms. A token without valid keys gets 0, -inf and +inf.
    """
    check_value_dim("d_v", d_v)
    if use_legacy is not False:
        checked_flag("use_legacy", use_legacy)
    if return_log2_lse is None:
        return PREFILL(Prefill(q, kv, indices, sm_scale, attn_sink, topk_length, False, out))
    in_base_2 = checked_flag("return_log2_lse", return_log2_lse)
    results = PREFILL(Prefill(q, kv, indices, sm_scale, attn_sink, topk_length, in_base_2, out))
    return results if in_base_2 else [results[0], None, None]


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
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
) -> tuple[Tensor, Tensor]:
    """Attend each query token to all of its request's cached tokens or, given `indices`, to the slots they name.

    Args:
        q: [b, s_q, h_q, d], with d 512 or 576. bfloat16, or float16 unless the cache is FP8.
        k_cache: [blocks, page_size, h_kv, d] in q's dtype; h_kv is 1 with `indices`. With `is_fp8_kvcache` and
            `indices`: uint8, int8 or float8_e4m3fn, shaped as by `allocate_k_cache`.
        block_table, cache_seqlens: int32 [b, max_blocks] and [b]. Ignored with `indices`.
        head_dim_v: must be 512.
        tile_scheduler_metadata, num_splits: the pair from `get_mla_metadata` or `get_mla_decoding_metadata`.
        softmax_scale: multiplies every dot product; d ** -0.5 by default.
        causal: query j sees the tokens up to `length - s_q + j`. Must be False with `indices`.
        is_fp8_kvcache: by default, whether `k_cache` has a dtype of one byte. Has no effect without `indices`.
        indices: int32 [b, s_q, topk], each `block * page_size + row`. Entries outside the cache are skipped.
            The next five arguments need it.
        attn_sink: float32 [h_q]. Multiplies `out` by sigmoid(lse - sink) and changes nothing else.
        extra_k_cache, extra_indices_in_kvcache: more keys for the same softmax, with a page size and a top-k
            of their own. The format is `k_cache`'s or, beside V4.1, FP4 in the same arrangement.
        topk_length, extra_topk_length: int32 [b], the leading indices to keep, clamped to [0, topk].
        batch_invariant: makes a request's bits independent of the rest of its batch. Slower for small batches.
        cache_leftpad: int32 [b], the leading tokens to skip, which `cache_seqlens` counts too. Not with `indices`.
        k_rope_cache: [blocks, page_size, h_kv, 64], the last channels of 16-bit keys whose first 512 are `k_cache`.
            Not with an extra cache.
        out: [b, s_q, h_q, 512] in q's dtype, to be written and returned.
        enable_batch_invariant: as `batch_invariant`, but it must not change while the metadata is reused.
        use_legacy: makes a V4.1 cache split, not interleaved, unless `kv_format` says which. It has no other effect.
        kv_format: the name of a quantised `k_cache`'s format. By default its shape decides, and 528 bytes a token
            mean V4.1, or with metadata in bare tensors V32_NO_ROPE.
        descale_q, descale_k: float32 [1], the scales of an FP8 `q` and `k_cache` in dense decode, as
            `flash_mla_with_kvcache_fp8` describes.

    Returns:
        `(out, lse)`: [b, s_q, h_q, 512] in q's dtype, and float32 [b, h_q, s_q], a natural logarithm.
        A token without valid keys gets 0 and +inf.
    """
    metadata: Any = tile_scheduler_metadata
    is_foreign = not isinstance(metadata, FlashMLASchedMeta)
    if is_foreign and not hasattr(metadata, "have_initialized"):
        check_tensor_metadata(metadata, num_splits)
    elif num_splits is not None:
        raise ValueError(f"num_splits must be None, got {num_splits!r}")
    check_value_dim("head_dim_v", head_dim_v)
    # Tested in place, since a call of `checked_flag` for each would show in every decode's time.
    if not (causal is batch_invariant is enable_batch_invariant is False):
        causal = checked_flag("causal", causal)
        enable_batch_invariant = checked_flag("enable_batch_invariant", enable_batch_invariant)
        batch_invariant = checked_flag("batch_invariant", batch_invariant) or enable_batch_invariant
    if use_legacy is not False:
        use_legacy = checked_flag("use_legacy", use_legacy)
    if is_fp8_kvcache is None:
        is_fp8 = indices is not None and getattr(k_cache, "dtype", None) in FP8_DTYPES
    else:
        is_fp8 = checked_flag("is_fp8_kvcache", is_fp8_kvcache)

    call: DenseDecode | SparseDecode
    if indices is None:
        if not (attn_sink is topk_length is extra_k_cache is extra_indices_in_kvcache is extra_topk_length is None):
            given = (attn_sink, topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length)
            refuse_any(_SPARSE_ONLY, given, "indices")
        if kv_format is not None:
            raise ValueError("got kv_format, which needs indices")
        decode = DENSE_DECODE
        call = DenseDecode(
            q, k_cache, block_table, cache_seqlens, softmax_scale, causal, batch_invariant, cache_leftpad,
            k_rope_cache, descale_q, descale_k, out,
        )  # fmt: skip
    elif causal:
        raise ValueError("causal must be False when indices are given, got True")
    elif not (cache_leftpad is descale_q is descale_k is None):
        refuse_any(("cache_leftpad",), (cache_leftpad,), "indices to be None")
        raise UnsupportedError("got descale_q or descale_k, which need indices to be None")
    else:
        if num_splits is not None and kv_format is None:
            kv_format = implied_by_tensor_metadata(k_cache)
        decode = SPARSE_DECODE
        call = SparseDecode(
            q, k_cache, indices, topk_length, extra_k_cache, extra_indices_in_kvcache, extra_topk_length,
            softmax_scale, attn_sink, is_fp8, batch_invariant, k_rope_cache, kv_format, use_legacy, out,
        )  # fmt: skip

    if is_foreign:  # tensors, or an installed FlashMLA's, left as it is, since that library may get the next call
        return decode(call)
    config = config_of(
        q, k_cache, causal, is_fp8, indices, extra_k_cache, extra_indices_in_kvcache, enable_batch_invariant
    )
    if not metadata.have_initialized:
        results = decode(call)
        record_use(metadata, config, results[1])
        return results
    if not is_reusable(metadata, config):
        call.checked()  # a fault of the call's own is named first
        refuse_reuse(metadata, config)
    return decode(call)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: Tensor,
    num_splits: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode in plain FP8, as vLLM calls it. The other arguments are `flash_mla_with_kvcache`'s.

    Args:
        q, k_cache: float8_e4m3fn, or its bytes as uint8, in every channel.
        tile_scheduler_metadata, num_splits: the pair from `get_mla_metadata_dense_fp8`.
        descale_q, descale_k: float32 [1] or [], by which the codes are multiplied. Both are required.

    Returns:
        `(out, lse)`, with `out` in bfloat16.
    """
    check_tensor_metadata(tile_scheduler_metadata, num_splits)
    check_value_dim("head_dim_v", head_dim_v)
    if descale_q is None:
        raise TypeError("descale_q must be a tensor, got None")
    options = (softmax_scale, checked_flag("causal", causal), False, None, None, descale_q, descale_k)
    return DENSE_DECODE(DenseDecode(q, k_cache, block_table, cache_seqlens, *options))
