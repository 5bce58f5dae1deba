"""The same functions in plain torch, for any device. They check nothing, and wait for the device."""

from .cache.reference import cp_gather_indexer_k_quant_cache, fused_store_index_k_cache, indexer_k_quant_and_cache  # noqa: F401
from .logits.reference import fp8_fp4_mqa_logits, fp8_fp4_paged_mqa_logits, fp8_mqa_logits, fp8_paged_mqa_logits  # noqa: F401
from .lookup.reference import select_keys, select_paged_keys  # noqa: F401
from .selection.reference import (  # noqa: F401
    fast_topk_transform_fused,
    fast_topk_transform_ragged_fused,
    fast_topk_v2,
    top_k_page_table_transform,
    top_k_per_row_decode,
    top_k_per_row_prefill,
    top_k_ragged_transform,
)
