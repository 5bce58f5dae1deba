"""Writing keys into the paged FP8 cache, and gathering them out of it, as vLLM and SGLang do.

A cache is uint8 [pages, P, 1, 132], [pages, P, 132] or [pages, P * 132]. That shape is nominal: a page holds 128 codes
for each of its P keys, and then their P float32 scales. Pages may lie any distance apart.
"""

from torch import Tensor

from .op import GATHER, QUANTIZE, STORE, Gather, Quantize, Store


def indexer_k_quant_and_cache(
    k: Tensor, kv_cache: Tensor, slot_mapping: Tensor, quant_block_size: int, kv_cache_dtype: str
) -> None:
    """vLLM's writer. Each key is divided by its scale, `max(absmax, 1e-4) / 448`, and rounded to FP8.

    Args:
        k: bfloat16, float16 or float32 [tokens, 128]. A key that holds an infinity or NaN is stored as all NaN.
        slot_mapping: int32 or int64 [tokens], each `page * P + row`. A slot outside the cache writes nothing. The
            others must be distinct, which is not checked. Keys after the last slot are ignored.
        quant_block_size: must be 128.
        kv_cache_dtype: "ue8m0" rounds each scale up to a power of two. Other names, such as "float32", leave it.
    """
    QUANTIZE(Quantize(k, kv_cache, slot_mapping, quant_block_size, kv_cache_dtype))


def fused_store_index_k_cache(
    key: Tensor, index_k_with_scale: Tensor, out_cache_loc: Tensor, page_size: int = 64
) -> None:
    """SGLang's writer: like vLLM's with unrounded scales, but each key is multiplied by its scale's reciprocal."""
    STORE(Store(key, index_k_with_scale, out_cache_loc, page_size))


def cp_gather_indexer_k_quant_cache(
    kv_cache: Tensor, dst_k: Tensor, dst_scale: Tensor, block_table: Tensor, cu_seq_lens: Tensor
) -> None:
    """Copy each request's keys out of the cache, one request after another, into the form that prefill takes.

    Args:
        dst_k: FP8 or uint8 [N, 128].
        dst_scale: uint8 [N, 4] or float32 [N].
        block_table: int32 [B, any width]. A key whose page is not in the table, or not in the cache, becomes zero.
        cu_seq_lens: int32 [B + 1], not falling. Request b fills rows from `cu_seq_lens[b]` to `cu_seq_lens[b + 1]`,
            as far as they exist. Other rows are left alone.
    """
    GATHER(Gather(kv_cache, dst_k, dst_scale, block_table, cu_seq_lens))
