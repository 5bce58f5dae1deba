"""The logits' cases for the shared tests."""

import math
import re

import torch

from dropin.suites.indexer.logits import Decode, Prefill, has_fp8_products

from ..harness.sass import sass_of

PARITY = {
    "logits-causal": Prefill(35, 150, requests=2, heads=8),
    "logits-few-rows": Prefill(5, 300, coarse=False),
    "logits-wild-ranges": Prefill(19, 300, heads=32, ranges="wild"),
    "logits-shifted": Prefill(40, 200, heads=3, channels=64, ranges="wild", max_seqlen_k=70, fast=False),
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
    "logits-paged-many-requests": Decode((0, 300, 5, 64, 1000) * 60),
    "logits-paged-all-empty": Decode((0,) * 5),
    "logits-paged-small-pages": Decode((20000, 17, 4000), tokens=4, page_size=16, is_wild=True),
    "logits-paged-large-pages": Decode((20000, 17, 4000), tokens=9, page_size=256),
}

REPLAYED = ["logits-prefill-h32-requests", "logits-paged-batch"]
TRACED = ["logits-shifted", "logits-paged-odd-pages"]

# The later names clean nothing, so every column of their cases has a key.
PROBED = {
    "probe-logits": Prefill(3, 20, heads=32),
    "probe-later-logits": Prefill(3, 20, heads=32, ranges="whole", max_seqlen_k=20, function="fp8_fp4_mqa_logits"),
    "probe-paged-logits": Decode((70, 9), tokens=2, heads=32),
    "probe-later-paged-logits": Decode((70, 70), heads=32, function="fp8_fp4_paged_mqa_logits"),
}
UNPROBED = {"get_num_sms": "it takes no tensor", "get_paged_mqa_logits_metadata": "it reads no tensor"}
ACCEPTED = dict.fromkeys(
    ("fp8_paged_mqa_logits", "fp8_fp4_paged_mqa_logits"), "kv_cache:0 kv_cache:1 block_table:1 schedule_meta:0"
)

BATCHED = {
    "logits": lambda batch: Prefill(batch, 20, heads=4),
    "logits-paged": lambda batch: Decode((9,) * batch, heads=4, page_size=16),
}
GROWING = {
    "logits": lambda length: Prefill(2, length, heads=4),
    "logits-paged": lambda length: Decode((length, 9), heads=4),
}

# From Triton 3.8, prefill spills one word as it starts on a group of queries.
SPILL_BUDGETS = {"score_share": (0, 2)}


def compiled_calls(kernel, path):
    if path == "ampere" and has_fp8_products(kernel, torch.device("cpu")):
        return [Decode((64, 64)).build(kernel)]
    return [Prefill(64, 64).build(kernel), Decode((64, 64)).build(kernel)]


def swept_calls(kernel):
    for batch, length in ((1, 64), (2, 1), (16, 1000), (33, 4096)):
        yield Prefill(32 * batch + length % 7, length).build(kernel)
        yield Decode((length,) * batch).build(kernel)


def check_binary(binary):
    if binary.name in ("score_share", "score_by_warps"):
        # Triton before 3.9 cannot give PTX a buffer's address, so each kernel takes its one buffer to come first.
        [shape] = re.findall(r"ttg.local_alloc.*-> !ttg.memdesc<([\dx]+)xi8", binary.asm["ttgir"])
        others = {*map(int, re.findall(r"@global_smem, i\d+ (\d+)", binary.asm["llir"]))} - {0}
        assert all(offset >= math.prod(map(int, shape.split("x"))) for offset in others)
    if binary.name == "score_share":
        assert "score_share_param_0[128]" in binary.asm["ptx"], "the loader's PTX names this descriptor"
        # When ptxas gives up on overlapping products, it waits for each step, and says so only in its log.
        sass = sass_of(binary)
        assert sass.count("QGMMA") == 4 * sass.count("WARPGROUP.DEPBAR")
