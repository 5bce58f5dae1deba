"""The curves of `dropin bench --sweep`."""

import math
from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...workload import Curve, Workload
from .benchmarks import block_mean, operator, topk_mask

_TILES = {64: (4, 4, 4), 128: (4, 4, 8), 256: (4, 8, 8)}


def _video(
    kernel: ModuleType, heads: int = 12, frames: int = 13, keys: int = 4096, block: int = 64, **options: Any
) -> Workload:
    """Each query attends to the slots of `keys` keys. More than one head, so that only a sample is judged."""
    workload = operator(kernel, heads, (frames, 30, 52), math.ceil(keys / block), tile=_TILES[block], **options)
    return replace(workload, use_graph=True, measure_memory=False)


def cases() -> dict[str, Curve]:
    forward, train = partial(_video, train=False), partial(_video, train=True)
    return {
        "forward-channels": Curve.of(forward, dim=(40, 64, 72, 96, 100, 128)),
        "train-channels": Curve.of(train, dim=(40, 64, 72, 96, 128)),
        "train-heads": Curve.of(partial(train, frames=5), heads=(1, 3, 4)),
        "forward-frames": Curve.of(forward, frames=(1, 4, 5)),
        "forward-keys": Curve.of(forward, keys=(64, 960, 1024)),
        "forward-block": Curve.of(forward, block=(128, 256), grows=False),
        "train-dtype": Curve.of(train, dtype=(torch.bfloat16, torch.float16), grows=False),
        "forward-strides": Curve.of(forward, strides=("strided", "unaligned"), grows=False),
        "block-mean-channels": Curve.of(partial(block_mean, heads=12, tiles=624), dim=(72, 100, 128)),
        "topk-mask-tiles": Curve.of(partial(topk_mask, heads=12), tiles=(1023, 1024, 1025, 1440)),
    }
