"""The logits' cases for the shared tests."""

from dropin.suites.indexer.logits import Decode, Prefill

PARITY = {
    "logits-causal": Prefill(35, 150, requests=2, heads=8),
    "logits-few-rows": Prefill(5, 300, coarse=False),
    "logits-wild-ranges": Prefill(19, 300, heads=32, ranges="wild"),
    "logits-shifted": Prefill(40, 200, heads=3, channels=64, ranges="wild", max_seqlen_k=70),
    "logits-many-heads": Prefill(2, 70, heads=130, channels=32, fast=False),
    "logits-paged": Decode((700, 0, 1, 64, 65)),
    "logits-paged-drafts": Decode((130, 2, 66), tokens=3, per_query=False, coarse=False),
    "logits-paged-wild": Decode((200, 130, 256, 70, 9, 100), tokens=2, heads=32, is_wild=True, columns=300),
    "logits-paged-odd-pages": Decode((50, 7), heads=5, channels=32, page_size=3, page_gap=4, columns=40, fast=False),
    "logits-paged-long-drafts": Decode((140, 20), tokens=33, heads=2, page_size=128, page_gap=512),
}
GPU_PARITY, PROBED, UNPROBED, ACCEPTED, BATCHED, GROWING = {}, {}, {}, {}, {}, {}
REPLAYED, TRACED, CONTIGUOUS_ONLY = [], [], []
SPILL_BUDGETS, STACK_BUDGETS, SWEPT_VARIANTS = {}, {}, {}


def compiled_calls(kernel, path):
    return []


def swept_calls(kernel):
    return []
