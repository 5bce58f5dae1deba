"""The cases of `dropin bench`. No peer multiplies two NVFP4 matrices on Hopper, so theirs get bfloat16 activations."""

from collections.abc import Callable
from functools import partial
from types import ModuleType

import torch
from torch import Tensor

from ...problem import Problem
from ...workload import Call, Peer, Workload
from .cases import Linear, Product, Quantize
from .expert_benchmarks import MIXTURES, mixture

_BYTES_PER_VALUE = 9 / 16


def _operands(kernel: ModuleType, problem: Problem) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Activations in bfloat16, the weights' codes and tiled scales, and alpha."""
    given = problem.arguments
    if problem.function == "linear_fp4":
        return given["x"], given["codes"], given["scales"], given["alpha"]
    x = kernel.e2m1_and_ufp8sf_scale_to_float(given["a"], given["a_descale"]).bfloat16()
    return x, given["b"].T, given["b_descale"].T, given["alpha"]


def _bind_cublas(kernel: ModuleType, peer: ModuleType, problem: Problem) -> Call:
    x, codes, scales, alpha = _operands(kernel, problem)
    weights, factor = kernel.e2m1_and_ufp8sf_scale_to_float(codes, scales).to(x.dtype).T, alpha.item()
    out = x.new_empty(len(x), len(codes))
    return lambda: [peer.addmm(out, x, weights, beta=0, alpha=factor, out=out)]


def _bind_humming(kernel: ModuleType, peer: ModuleType, problem: Problem) -> Call:
    x, codes, scales, alpha = _operands(kernel, problem)
    linear = scales.view(-1, scales.shape[1] // 4, 32, 4, 4).transpose(1, 3).reshape(scales.shape)[: len(codes)]
    config = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = peer.HummingLayer(len(codes), x.shape[1], config, torch_dtype=x.dtype).cuda()
    layer.load_from_tensors(
        {"weight": codes, "weight_scale": linear.view(torch.float8_e4m3fn), "weight_scale_2": alpha}
    )
    layer.transform()
    return lambda: [layer(x)]


def product(kernel: ModuleType, case: Product | Linear) -> Workload:
    rows, columns, depth = case.rows, case.columns, case.depth
    activations = rows * depth * (2 if isinstance(case, Linear) else _BYTES_PER_VALUE)
    peers = [
        Peer("cuBLAS bf16", "torch", partial(_bind_cublas, kernel)),
        Peer("Humming", "humming.layer", partial(_bind_humming, kernel)),
    ]
    size = activations + columns * depth * _BYTES_PER_VALUE + 2 * rows * columns
    return Workload(case.build(kernel), 2 * rows * columns * depth, size, peers)


def quantize(kernel: ModuleType, rows: int, depth: int) -> Workload:
    problem = Quantize((rows, depth)).build(kernel)
    return Workload(problem, flops=0, bytes=rows * depth * (2 + _BYTES_PER_VALUE), peers=[])


def cases() -> dict[str, Callable[[ModuleType], Workload]]:
    shapes = [(1, 28672, 8192), (16, 28672, 8192), (256, 13824, 5120), (35328, 13824, 5120)]
    others = [(1, 4096, 4096), (16, 5120, 13824), (64, 28672, 8192), (1024, 5376, 14336), (32760, 1536, 1536)]
    products: dict[str, Product | Linear] = {f"m{m}-n{n}-k{k}": Product(m, n, k) for m, n, k in shapes + others}
    products |= {f"linear-m{m}-n{n}-k{k}": Linear(m, n, k, bias=None) for m, n, k in shapes}
    workloads: dict[str, Callable[[ModuleType], Workload]] = {
        name: partial(product, case=case) for name, case in products.items()
    }
    workloads |= {name: partial(mixture, case=case) for name, case in MIXTURES.items()}
    return {**workloads, "quantize-m35328-k5120": partial(quantize, rows=35328, depth=5120)}
