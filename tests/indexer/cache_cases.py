"""The key cache's cases for the shared tests."""

import torch

from dropin.suites.indexer.cache import Gather, Write

MIXED = (70, 0, 1, 64, 0, 0, 9)

PARITY = {
    "write-ue8m0": Write(200),
    "write-float32-scales": Write(200, "float32", 5, torch.float16, torch.int32, rank=4, padding=3),
    "write-float32-keys": Write(60, "auto", 1, torch.float32),
    "write-sglang": Write(200, None, rank=2),
    "write-sglang-small-pages": Write(60, None, 3, torch.float16, torch.int32, padding=16),
    "gather": Gather(MIXED, spare_rows=70),
    "gather-wild-table": Gather(MIXED, 5, rank=4, padding=3, irregular=True),
    "gather-short-destination": Gather(MIXED, 1, rank=2, float_scales=True, spare_rows=-12),
}

GPU_PARITY = {
    "full-write-ue8m0": Write(20000),
    "full-write-float32-scales": Write(20000, "float32"),
    "full-write-sglang": Write(20000, None, rank=2),
    "full-gather": Gather((30000, *range(300)), irregular=True, spare_rows=100),
}

REPLAYED = ["full-write-ue8m0", "full-gather"]
TRACED = ["write-ue8m0", "write-sglang", "gather"]

PROBED = {
    "probe-write": Write(9, page_size=4),
    "probe-write-sglang": Write(9, None, 4, rank=2),
    "probe-gather": Gather((5, 0, 3), 4),
}

ACCEPTED = {
    "indexer_k_quant_and_cache": "kv_cache:0 kv_cache:1 slot_mapping:0",
    "fused_store_index_k_cache": "index_k_with_scale:0",
    "cp_gather_indexer_k_quant_cache": "kv_cache:0 kv_cache:1 block_table:1",
}

BATCHED = {"write": Write, "gather": lambda batch: Gather((3,) * batch, 4)}

GROWING = {
    "write": lambda size: Write(size, irregular=False),
    "gather": lambda size: Gather((size,) * (size % 3 + 1)),
}


def compiled_calls(kernel, path):
    cases = (Write(9), Write(9, "float32"), Gather(MIXED)) if path == "portable" else ()
    return [case.build(kernel) for case in cases]


def swept_calls(kernel):
    return [case(batch).build(kernel) for batch in (1, 16, 67) for case in BATCHED.values()]
