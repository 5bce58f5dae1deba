"""The one call's cases for the shared tests."""

from functools import partial

import torch

from dropin.suites.indexer.lookup import Select, SelectPaged

BF16, FP16 = torch.bfloat16, torch.float16
REQUESTS, LENGTHS = ((9, 60), (4, 4), (3, 30)), (70, 0, 9, 33)

small = partial(Select, k=12, heads=4)
small_paged = partial(SelectPaged, k=12, heads=4, page_size=16)
dense = partial(small_paged, dtype=BF16, page_size=None)

PARITY = {
    "select": Select(REQUESTS, 12, 32),
    "select-wild-bounds": small(REQUESTS, irregular=True),
    "select-bf16-cut-short": small(REQUESTS, dtype=BF16, max_seqlen_k=40, has_offsets=True),
    "select-paged": SelectPaged(LENGTHS, 2, 12, 32),
    "select-paged-wild-lengths": small_paged(LENGTHS, 3, all_lengths=False, irregular=True),
    "select-paged-own-slots": small_paged(LENGTHS, dtype=FP16, slot_page_size=5, max_context_len=50),
    "select-paged-first-keys": small_paged(LENGTHS, 2, all_lengths=False, has_first_keys=True),
    "select-dense-positions": dense(LENGTHS, as_positions=True),
    "select-dense-slots": dense(LENGTHS, 2, has_first_keys=True),
}

_LONG = (40000, 0, 2048, 2049, *range(100, 20000, 777))
GPU_PARITY = {
    "full-select": Select(((1000, 20000), (2500, 2500), (1, 1), (77, 5001)), irregular=True),
    "full-select-in-chunks": Select(((3000, 70001),), heads=32),
    "full-select-bf16": Select(((3000, 3000),) * 2, 512, 32, BF16, 3000, has_offsets=True),
    "full-select-paged": SelectPaged(_LONG, 2, irregular=True),
    "full-select-paged-one-request": SelectPaged((131073,), heads=32, all_lengths=False, slot_page_size=1),
    "full-select-dense": SelectPaged(_LONG, 1, 2048, 32, BF16, None, has_first_keys=True, as_positions=True),
}

REPLAYED = ["full-select", "full-select-paged"]
TRACED = ["select", "select-bf16-cut-short", "select-paged", "select-dense-positions"]

PROBED = {
    "probe-select": small(((3, 20),), dtype=BF16, has_offsets=True),
    "probe-select-paged": small_paged((40, 9), 2, slot_page_size=8),
    "probe-select-dense": dense((20, 9), 2, has_first_keys=True),
}

ACCEPTED = {
    "select_keys": "kv:0",
    "select_paged_keys": "kv_cache:0 kv_cache:1 block_table:1 slot_table:1",
}

BATCHED = {
    "select": lambda batch: Select(((1, 20),) * batch, 12, 32, max_seqlen_k=20),
    "select-paged": lambda batch: SelectPaged((20,) * batch, 1, 12, 32),
}

GROWING = {
    "select": lambda length: Select(((2, length),) * 2, 512, 32, max_seqlen_k=length),
    "select-paged": lambda length: SelectPaged((length, 9), 1, 512, 32, max_context_len=length),
    "select-dense": lambda length: SelectPaged((length, 9), 1, 512, 32, BF16, None, as_positions=True),
}


def compiled_calls(kernel, path):
    """The logits and the top-k compile their own cases."""
    return [PARITY["select"].build(kernel)] if path == "portable" else []


def swept_calls(kernel):
    return []
