"""The curves of `dropin bench --sweep`."""

from functools import partial
from types import ModuleType
from typing import Any

import torch

from ...workload import Curve, Workload
from .benchmarks import dense, paged, simple
from .cases import Attention, Route
from .model_caches import Dense, Paged

_CACHE_DTYPES = (torch.float8_e4m3fn, torch.bfloat16)


def _decode(
    kernel: ModuleType,
    route: Route = "simple",
    batch: int = 16,
    length: int = 2048,
    kv_heads: int = 8,
    group: int = 4,
    **options: Any,
) -> Workload:
    return simple(kernel, Attention(route, [length] * batch, kv_heads * group, kv_heads, **options))


def _dense(kernel: ModuleType, batch: int = 8, length: int = 4096, queries: int = 1) -> Workload:
    return dense(kernel, Dense(batch, length, queries=queries, heads=32, kv_heads=8))


def _paged(kernel: ModuleType, page_size: int) -> Workload:
    return paged(kernel, Paged([2048] * 16, page_size=page_size, heads=32, kv_heads=8))


def cases() -> dict[str, Curve]:
    mla = partial(_decode, batch=32, kv_heads=1, group=128, head_size=576, value_size=512, layout="mla")
    return {
        "batch": Curve.of(partial(_decode, length=512), batch=(1, 3, 17, 33, 64, 133)),
        "length": Curve.of(partial(_decode, batch=32), length=(1, 33, 129, 256, 1000, 1024)),
        "kv-heads": Curve.of(_decode, kv_heads=(1, 3, 8, 10, 28, 32)),
        "group": Curve.of(partial(_decode, kv_heads=2, batch=32), group=(1, 7, 9, 16, 17, 48, 64)),
        "channels": Curve.of(_decode, head_size=(32, 64, 72, 80, 96, 98, 128, 192, 256, 512)),
        "fp8-channels": Curve.of(partial(_decode, kv_dtype=torch.float8_e4m3fn), head_size=(64, 96, 128, 256)),
        "dtype": Curve.of(_decode, kv_dtype=_CACHE_DTYPES),
        "alignment": Curve.of(_decode, grows=False, layout=("strided", "unaligned")),
        "mla-heads": Curve.of(mla, group=(8, 16, 20, 32, 64, 96, 128)),
        "mla-dtype": Curve.of(mla, kv_dtype=_CACHE_DTYPES),
        "invariant-batch": Curve.of(partial(_decode, route="invariant"), batch=(1, 5, 16, 17)),
        "dense-batch": Curve.of(_dense, batch=(1, 3, 8, 33)),
        "dense-queries": Curve.of(_dense, queries=(1, 2, 4)),
        "page-size": Curve.of(_paged, grows=False, page_size=(1, 16, 64)),
    }
