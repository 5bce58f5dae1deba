"""The lightning indexer of DeepSeek's sparse attention, with the interfaces of DeepGEMM, FlashInfer and the servers."""

from . import reference
from ._runtime import explain, warm_up
from .cache.api import cp_gather_indexer_k_quant_cache, fused_store_index_k_cache, indexer_k_quant_and_cache
from .logits.api import (
    fp8_fp4_mqa_logits,
    fp8_fp4_paged_mqa_logits,
    fp8_mqa_logits,
    fp8_paged_mqa_logits,
    get_num_sms,
    get_paged_mqa_logits_metadata,
)
from .lookup.api import select_keys, select_paged_keys
from .selection.api import (
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
    top_k_page_table_transform,
    top_k_per_row_decode,
    top_k_per_row_prefill,
    top_k_ragged_transform,
)

__all__ = [
    "cp_gather_indexer_k_quant_cache",
    "explain",
    "fast_topk_transform_fused",
    "fast_topk_transform_ragged_fused",
    "fast_topk_v2",
    "fp8_fp4_mqa_logits",
    "fp8_fp4_paged_mqa_logits",
    "fp8_mqa_logits",
    "fp8_paged_mqa_logits",
    "fused_store_index_k_cache",
    "get_num_sms",
    "get_paged_mqa_logits_metadata",
    "indexer_k_quant_and_cache",
    "reference",
    "select_keys",
    "select_paged_keys",
    "top_k_page_table_transform",
    "top_k_per_row_decode",
    "top_k_per_row_prefill",
    "top_k_ragged_transform",
    "warm_up",
]
