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
GPU_PARITY = {
    "logits-prefill-h64": Prefill(700, 5000, coarse=False),
    "logits-prefill-h32-requests": Prefill(333, 1500, requests=5, heads=32),
    "logits-prefill-many-groups": Prefill(9000, 700, ranges="random"),
    "logits-prefill-shifted": Prefill(301, 3001, requests=3, max_seqlen_k=3001),
    "logits-prefill-h48": Prefill(100, 2000, heads=48, ranges="wild"),
    "logits-prefill-h128": Prefill(100, 2000, heads=128),
    "logits-paged-long": Decode((131072,), heads=32, coarse=False),
    "logits-paged-batch": Decode(tuple(range(0, 9000, 71)), tokens=2),
    "logits-paged-many-requests": Decode((0, 300, 5, 64, 1000) * 260),
    "logits-paged-all-empty": Decode((0,) * 5),
    "logits-paged-small-pages": Decode((20000, 17, 4000), tokens=4, page_size=16, is_wild=True),
    "logits-paged-large-pages": Decode((20000, 17, 4000), tokens=9, page_size=256),
}
PROBED, UNPROBED, ACCEPTED, BATCHED, GROWING = {}, {}, {}, {}, {}
REPLAYED, TRACED, CONTIGUOUS_ONLY = [], [], []
SPILL_BUDGETS, STACK_BUDGETS, SWEPT_VARIANTS = {}, {}, {}


def compiled_calls(kernel, path):
    return []


def swept_calls(kernel):
    return []
