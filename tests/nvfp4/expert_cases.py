"""The experts' cases for the shared tests."""

from functools import partial

import torch

from dropin.suites.nvfp4.experts import Experts

F16 = torch.float16

trained = partial(Experts, 5, 2, 2, 64, 32, wide_ids=True, differentiated=True)
PARITY = {
    "experts": Experts(5, 4, 2, 64, 32),
    "experts-gradients": trained(),
    "experts-gradients-wild": trained("wild", F16, "gelu_tanh", limit=0.7, first_expert=1),
    "experts-gradients-ungated": trained(activation="relu2", is_gated=False, limit=1.5),
    "experts-wild-shard": Experts(
        30, 2, 3, 96, 160, "wild", F16, "gelu_tanh", limit=0.7, first_expert=1, wide_ids=True
    ),
    "experts-ungated": Experts(9, 3, 2, 48, 16, "one", activation="relu2", is_gated=False, limit=1.5),
}

# Each width leaves a part of a tile, a span and a step. The tokens reach every height of tile on every path.
odd = partial(Experts, experts=20, k=4, hidden=608, inner=352)
shard = partial(odd, routing="wild", dtype=F16, activation="gelu_tanh", limit=0.7, first_expert=5, wide_ids=True)
ungated = partial(odd, routing="skewed", activation="relu2", is_gated=False)
GPU_PARITY = {
    **{f"experts-t{tokens}": odd(tokens) for tokens in (1, 20, 80, 200, 1350)},
    **{f"experts-skewed-t{tokens}": odd(tokens, routing="skewed") for tokens in (20, 80, 200, 700)},
    **{f"experts-shard-t{tokens}": shard(tokens) for tokens in (1, 100, 1000)},
    **{f"experts-ungated-t{tokens}": ungated(tokens) for tokens in (1, 80, 1000)},
    **{f"experts-one-t{tokens}": odd(tokens, routing="one") for tokens in (1, 20, 1000)},
    **{f"experts-odd-blocks-t{tokens}": odd(tokens, hidden=592, inner=80) for tokens in (1, 80, 700)},
    "experts-many": Experts(300, 600, 10, 256, 64),
    "experts-qwen-t4": Experts(4, 128, 8, 2048, 768),
    "experts-deepseek-t64": Experts(64, 256, 8, 7168, 256),
    "experts-in-chunks": Experts(9000, 16, 8, 4096, 256),
}

REPLAYED = ["experts-t1", "experts-skewed-t20", "experts-odd-blocks-t80", "experts-skewed-t700"]
TRACED = ["experts-gradients"]
PROBED = {"probe-experts": Experts(3, 2, 2, 64, 32)}
BATCHED = {"experts": lambda batch: Experts(batch, 32, 2, 64, 32)}
GROWING = {"experts": lambda length: Experts(length, 8, 2, 64, 32)}

COMPILED = {
    "hopper": [Experts(tokens, 4, 2, 512, inner) for tokens, inner in ((1, 288), (8, 272), (200, 288))],
    "ampere": [Experts(1, 4, 2, 512, 288), Experts(200, 4, 2, 512, 288)],
    "portable": [Experts(100, 4, 2, 512, 288, limit=7.0)],
}
