# PLACEHOLDER
fast_topk_transform_fused = None
fast_topk_transform_ragged_fused = None
fast_topk_v2 = None
top_k_page_table_transform = None
top_k_per_row_decode = None
top_k_per_row_prefill = None
top_k_ragged_transform = None
