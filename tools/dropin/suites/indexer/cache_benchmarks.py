"""The key cache's rows in `dropin check` and `dropin bench`."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

from ...problem import Case
from ...workload import Curve, Workload
from .cache import Gather, Write

_REPEATS = 20


def _write(kernel: ModuleType, tokens: int, scale_format: str | None = "ue8m0") -> Workload:
    case = Write(tokens, scale_format, rank=3 if scale_format else 2, irregular=False)
    return Workload(case.build(kernel), flops=0, bytes=tokens * (256 + 8 + 132), peers=[], repeats=_REPEATS)


def _gather(kernel: ModuleType, batch: int, length: int) -> Workload:
    return Workload(Gather([length] * batch).build(kernel), flops=0, bytes=2 * 132 * batch * length, peers=[])


def checks(on_gpu: bool) -> dict[str, Case]:
    tokens, lengths = (8192, (30000, 0, 1, 4097)) if on_gpu else (40, (70, 0, 1, 9))
    return {
        f"write-vllm-{tokens}": Write(tokens),
        f"write-sglang-{tokens}": Write(tokens, None, rank=2),
        f"gather-b{len(lengths)}": Gather(lengths),
    }


def benchmarks() -> dict[str, Callable[[ModuleType], Workload]]:
    return {
        "write-vllm-8k": partial(_write, tokens=8192),
        "write-sglang-8k": partial(_write, tokens=8192, scale_format=None),
        "write-sglang-128": partial(_write, tokens=128, scale_format=None),
        "gather-16x32k": partial(_gather, batch=16, length=32768),
    }


def curves() -> dict[str, Curve]:
    return {
        "write-tokens": Curve.of(_write, tokens=(1, 100, 1024, 16384)),
        "gather-batch": Curve.of(partial(_gather, length=3000), batch=(1, 7, 64, 300)),
    }
