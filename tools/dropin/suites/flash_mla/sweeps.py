"""The curves of `dropin bench --sweep`."""

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

from ...workload import Curve, Workload
from . import varlen_sweeps
from .benchmarks import decode, dense, dense_fp8, prefill, prefill_training

_HEADS = (1, 8, 16, 24, 32, 64, 96, 128)
_TOPK = (64, 100, 128, 300, 512, 640, 1000, 2048)


def _training(kernel: ModuleType, **sizes: int) -> Workload:
    """At these sizes, autograd's own host time would hide the kernels'."""
    return replace(prefill_training(kernel, **sizes), use_graph=True, measure_memory=False)


def cases() -> dict[str, Curve]:
    sizes: dict[str, Any] = {"heads": 128, "head_dim": 576, "topk": 2048}
    forward, train = (partial(make, **sizes, s_q=256, s_kv=8192) for make in (prefill, _training))
    sparse = partial(decode, **sizes, batch=16, context=4096)
    paged = partial(dense, batch=16, heads=128, s_q=1, context=4096)
    return {
        "prefill-tokens": Curve.of(forward, s_q=(1, 7, 33, 66, 67, 100, 132, 133, 512, 1100)),
        "prefill-heads": Curve.of(forward, heads=_HEADS),
        "prefill-topk": Curve.of(forward, topk=_TOPK),
        "prefill-channels": Curve.of(forward, head_dim=(512, 576)),
        "prefill-train-tokens": Curve.of(train, s_q=(1, 33, 133, 256, 530)),
        "prefill-train-heads": Curve.of(train, heads=_HEADS),
        "prefill-train-topk": Curve.of(train, topk=(100, 512, 1000, 2048)),
        "sparse-batch": Curve.of(sparse, batch=(1, 2, 3, 5, 8, 13, 17, 24, 33, 37, 50, 64, 67, 100, 128, 133)),
        "sparse-heads": Curve.of(sparse, heads=_HEADS),
        "sparse-topk": Curve.of(sparse, topk=_TOPK),
        "dense-batch": Curve.of(paged, batch=(1, 3, 16, 33, 67, 128)),
        "dense-length": Curve.of(paged, context=(16, 100, 200, 500, 2000, 8192)),
        "dense-heads": Curve.of(paged, heads=_HEADS),
        "dense-tokens": Curve.of(partial(paged, heads=16), s_q=(1, 2, 3, 4, 5, 8)),
        "dense-fp8-heads": Curve.of(partial(dense_fp8, **paged.keywords), heads=_HEADS),
        **varlen_sweeps.cases(),
    }
