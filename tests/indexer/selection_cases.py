"""Top-k's cases for the shared tests."""

from dataclasses import replace

import torch

from dropin.suites.indexer.selection import PATTERNS, TopK

EVERY = tuple(PATTERNS)

PARITY = {
    "topk-paged": TopK("paged", 10, 700, 64, lengths="edges", page_size=64),
    "topk-paged-from-starts": TopK("paged", 3, 300, 33, has_starts=True, dtype=torch.float16),
    "topk-every-keyword": TopK(
        "every-keyword", 4, 500, 50, ("adjacent",), has_starts=True, page_size=48, tie_break=2, group=2
    ),
    "topk-ragged-patterns": TopK("ragged", len(EVERY), 900, 100, EVERY, has_starts=True),
    "topk-ragged-bfloat16": TopK(
        "ragged", 3, 4500, 512, ("normal", "special", "any-bits"), torch.bfloat16, tie_break=2
    ),
    "topk-plain": TopK("plain", 2, 200, 256),
    "topk-grouped": TopK("grouped", 5, 200, 16, has_starts=True, group=2),
    "topk-shifted": TopK("shifted", 2, 200, 1),
    "topk-prefill": TopK("prefill", 10, 200, 16, lengths="edges", has_starts=True),
    "topk-decode": TopK("decode", 4, 200, 16, group=2),
    "topk-decode-flat": TopK("decode-flat", 6, 200, 16, lengths="edges", group=3),
}

GPU_PARITY = {
    "topk-one-long-row": TopK("paged", 1, 131072, 2048, lengths="full", page_size=64),
    "topk-million-columns": TopK("paged", len(EVERY), 2**20 + 3, 2048, EVERY, page_size=64),
    "topk-fewest-rows": TopK("paged", 8, 200003, 2048, EVERY[::2], page_size=64),
    "topk-few-rows": TopK("ragged", 2 * len(EVERY), 70001, 2048, EVERY, has_starts=True, tie_break=2),
    "topk-some-rows": TopK("ragged", 4 * len(EVERY), 100003, 512, EVERY, lengths="edges", has_starts=True),
    "topk-decode-batch": TopK("paged", 128, 49152, 2048, EVERY, lengths="edges", page_size=64),
    "topk-large-batch": TopK("paged", 200, 40000, 2048, EVERY, page_size=64),
    "topk-many-rows": TopK("ragged", 700, 32771, 2048, EVERY, lengths="edges", has_starts=True),
    "topk-many-rows-high-ties": TopK("ragged", 700, 20001, 1000, EVERY, has_starts=True, tie_break=2),
    "topk-causal": TopK("ragged", 9000, 9000, 2048, lengths="causal", has_starts=True),
    "topk-largest-fast-k": TopK("ragged", 700, 30000, 4096, EVERY, has_starts=True),
    "topk-huge-k": TopK("ragged", len(EVERY), 70001, 20000, EVERY, has_starts=True),
    "topk-long-bfloat16": TopK("ragged", 100, 50001, 1024, EVERY, torch.bfloat16, has_starts=True),
    "topk-long-float16": TopK("paged", len(EVERY), 150001, 2048, EVERY, torch.float16, has_starts=True),
}

REPLAYED = ["topk-every-keyword", "topk-one-long-row", "topk-many-rows"]
TRACED = ["topk-paged", "topk-every-keyword", "topk-decode"]

_SMALL = TopK("plain", 4, 40, 8, has_starts=True)
PROBED = {
    "topk-probed-paged": replace(_SMALL, form="every-keyword", page_size=4),
    "topk-probed-grouped": replace(_SMALL, form="grouped", group=2),
    "topk-probed-decode": replace(_SMALL, form="decode", has_starts=False, group=2),
    **{f"topk-probed-{form}": replace(_SMALL, form=form) for form in ("ragged", "plain", "shifted", "prefill")},
}

# Lengths are clipped to narrower scores and tables, and `row_to_batch` to a shorter table.
ACCEPTED = {
    "top_k_page_table_transform": "input:1 src_page_table:0 src_page_table:1",
    "top_k_ragged_transform": "input:1",
    "fast_topk_v2": "score:1",
    "fast_topk_transform_fused": "score:1 page_table_size_1:1",
    "fast_topk_transform_ragged_fused": "score:1",
}

BATCHED = {"topk": lambda batch: TopK("paged", batch, 64, 8, page_size=16)}
GROWING = {"topk": lambda length: TopK("paged", 2, length, 8, page_size=64)}


def compiled_calls(kernel, path):
    """With the fewest rows and with the most, which take the largest and the smallest programs."""
    cases = [replace(PARITY["topk-every-keyword"], columns=20000), TopK("grouped", 600, 64, 8, dtype=torch.bfloat16)]
    return [case.build(kernel) for case in cases]


def swept_calls(kernel):
    return []
