"""The curves of `dropin bench --sweep`."""

from functools import partial
from types import ModuleType

import torch

from ...workload import Curve, Workload
from .benchmarks import product, quantize
from .cases import Linear, Product
from .expert_benchmarks import QWEN, mixture

_ROUTINGS = ("uniform", "skewed", "one")


def _linear(
    kernel: ModuleType,
    rows: int = 256,
    columns: int = 4096,
    depth: int = 4096,
    dtype: torch.dtype = torch.bfloat16,
    gap: int = 0,
) -> Workload:
    return product(kernel, Linear(rows, columns, depth, dtype, gap=gap, bias=None))


def _mm(kernel: ModuleType, rows: int = 16, depth: int = 4096) -> Workload:
    return product(kernel, Product(rows, 4096, depth))


def cases() -> dict[str, Curve]:
    large, small = partial(_linear, columns=13824, depth=5120), partial(_linear, columns=1536, depth=1536)
    return {
        "linear-rows-large": Curve.of(large, rows=(1, 9, 33, 129, 257, 321, 512, 1100)),
        "linear-rows": Curve.of(_linear, rows=(1, 8, 17, 65, 128, 257, 520, 1024, 2100)),
        "linear-rows-small": Curve.of(small, rows=(1, 16, 64, 257, 520, 1100, 4200, 32760)),
        "linear-columns": Curve.of(_linear, columns=(1536, 3696, 4096, 4225, 8960)),
        "linear-depth": Curve.of(_linear, depth=(1536, 3696, 3712, 4096, 8960)),
        "decode-columns": Curve.of(partial(_linear, rows=1), columns=(1536, 4225, 8960, 17000, 28672)),
        "decode-depth": Curve.of(partial(_linear, rows=1), depth=(464, 3696, 3712, 14336)),
        "linear-dtype": Curve.of(_linear, grows=False, dtype=(torch.float16, torch.bfloat16)),
        "linear-alignment": Curve.of(_linear, grows=False, gap=(0, 16)),
        "mm-rows": Curve.of(_mm, rows=(1, 9, 17, 65, 257, 512, 2100)),
        "mm-depth": Curve.of(_mm, depth=(464, 3696, 3712, 8192)),
        "moe-tokens": Curve.of(partial(mixture, case=QWEN), tokens=(2, 4, 5, 48, 129, 353, 600, 897, 1500, 8192)),
        "moe-routing": Curve.of(partial(mixture, case=QWEN, tokens=256), grows=False, routing=_ROUTINGS),
        "moe-prefill-routing": Curve.of(partial(mixture, case=QWEN, tokens=4096), grows=False, routing=_ROUTINGS),
        "quantize-rows": Curve.of(partial(quantize, depth=4096), rows=(1, 129, 1000, 8192)),
        "quantize-depth": Curve.of(partial(quantize, rows=4096), depth=(464, 3696, 4096)),
    }
