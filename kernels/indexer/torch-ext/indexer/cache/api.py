# PLACEHOLDER
cp_gather_indexer_k_quant_cache = None
fused_store_index_k_cache = None
indexer_k_quant_and_cache = None
