"""Variable-length attention's curves of `dropin bench --sweep`."""

import random
from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...workload import Curve, Workload
from .varlen_benchmarks import varlen

_TOKENS = 16384


def _batch(
    kernel: ModuleType,
    batch: int = 4,
    length: int = 2048,
    heads: int = 16,
    kv_heads: int | None = None,
    channels: int = 128,
    **options: Any,
) -> Workload:
    return varlen(kernel, [(length, length)] * batch, heads, kv_heads or heads, (channels, channels), **options)


def _packed(kernel: ModuleType, length: int, train: bool) -> Workload:
    """As many tokens, in longer and longer sequences."""
    return _batch(kernel, _TOKENS // length, length, train=train)


def _ragged(kernel: ModuleType, longest: int, train: bool) -> Workload:
    """Most sequences are short, as documents are."""
    draw = random.Random(0)
    lengths: list[int] = []
    while left := _TOKENS - sum(lengths):
        lengths.append(min(round(longest ** draw.uniform(0.4, 1)), left))
    return varlen(kernel, [(n, n) for n in lengths], 16, 4, (128, 128), train)


def _cross(kernel: ModuleType, train: bool, queries: int = 16384, keys: int = 16384) -> Workload:
    return varlen(kernel, [(queries, keys)] * 2, 16, 4, (128, 128), train, causal=False)


def cases() -> dict[str, Curve]:
    forward, train = partial(_batch, train=False), partial(_batch, train=True)
    curves = {
        "forward-channels": Curve.of(forward, channels=(32, 64, 72, 80, 96, 128, 160, 192, 256)),
        "train-channels": Curve.of(train, channels=(32, 64, 80, 128, 160, 256)),
        "forward-heads": Curve.of(partial(forward, batch=1, length=4096), heads=(1, 2, 5, 12)),
        "train-heads": Curve.of(partial(train, batch=1, length=4096), heads=(1, 2, 5, 12)),
        "train-kv-heads": Curve.of(partial(train, batch=1, length=4096, heads=32), kv_heads=(1, 2, 8)),
        "forward-length": Curve.of(partial(_packed, train=False), length=(8, 32, 77, 197, 512, 1024)),
        "train-length": Curve.of(partial(_packed, train=True), length=(8, 32, 77, 197, 512, 1024)),
        "forward-ragged": Curve.of(partial(_ragged, train=False), longest=(64, 512, 4096)),
        "train-ragged": Curve.of(partial(_ragged, train=True), longest=(64, 512, 4096)),
        "forward-queries": Curve.of(partial(_cross, train=False), queries=(1, 16, 100, 512)),
        "train-queries": Curve.of(partial(_cross, train=True), queries=(16, 100, 512)),
        "forward-keys": Curve.of(partial(_cross, train=False), keys=(16, 77, 512)),
        "train-keys": Curve.of(partial(_cross, train=True), keys=(16, 77, 512)),
        "train-dtype": Curve.of(train, dtype=(torch.bfloat16, torch.float16), grows=False),
        "train-strides": Curve.of(train, strides=("strided", "unaligned"), grows=False),
    }
    return {f"varlen-{name}": curve for name, curve in curves.items()}
