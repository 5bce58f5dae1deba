# PLACEHOLDER
fp8_fp4_mqa_logits = None
fp8_fp4_paged_mqa_logits = None
fp8_mqa_logits = None
fp8_paged_mqa_logits = None
