"""Launches of the pooling kernels."""

from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from . import _runtime
from .shared.pooling import average_blocks, spread_gradient
from .shared.strided import strided


def block_mean(x: Tensor, sizes: Tensor, block: int) -> Tensor:
    batch, heads, _, dim = x.shape
    return _launch(average_blocks, x, sizes, block, x.new_empty((batch, heads, len(sizes), dim)))


def block_mean_gradient(grad: Tensor, sizes: Tensor, block: int) -> Tensor:
    batch, heads, blocks, dim = grad.shape
    return _launch(spread_gradient, grad, sizes, block, grad.new_empty((batch, heads, blocks * block, dim)))


def _launch(kernel: Any, source: Tensor, sizes: Tensor, block: int, result: Tensor) -> Tensor:
    _runtime.describe_device(source.device)  # refuses a CPU tensor
    if result.numel():
        batch, heads, _, dim = source.shape
        # One warp needs no shared memory to sum, and has 16 KB in flight.
        channels = min(next_power_of_2(dim), 128)
        rows = min(next_power_of_2(block), 128 // source.element_size())
        with torch.cuda.device_of(source):
            kernel[batch * heads * len(sizes), cdiv(dim, channels)](
                strided(source), sizes, result, heads, len(sizes), block, dim, rows, channels,
                num_warps=1, num_stages=1, enable_fp_fusion=True,
            )  # fmt: skip
    return result
