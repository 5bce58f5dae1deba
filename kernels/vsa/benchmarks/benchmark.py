"""Workloads for `kernels benchmark`, at Wan 1.3B's shape for 81 frames of 480 x 832."""

import math
from collections.abc import Callable
from functools import partial

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

HEAD_SIZE, SPARSITY = 128, 0.8


class VideoAttention(Benchmark):
    seed = 0
    heads = 12
    grid = (21, 30, 52)

    def _draw(self) -> None:
        # Sums of multiples of 1/16 are exact in any order, so the reference finds the same near ties.
        values = torch.randn(4, 1, self.heads, math.prod(self.grid), HEAD_SIZE, device=self.device)
        self.q, self.k, self.v, self.grad = ((values * 16).round() / 16).bfloat16()

    def _query_gradient(self, attend: Callable[..., Tensor]) -> Tensor:
        leaves = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        out = attend(*leaves, self.grid, SPARSITY)
        return torch.autograd.grad(out, leaves, self.grad.to(out.dtype))[0]

    def _reference(self) -> Callable[..., Tensor]:
        return partial(self.kernel.reference.video_attention, precision=torch.float32)

    setup_forward = setup_train = _draw

    def benchmark_forward(self) -> None:
        self.out = self.kernel.video_attention(self.q, self.k, self.v, self.grid, SPARSITY)

    def verify_forward(self) -> Tensor:
        return self._reference()(self.q, self.k, self.v, self.grid, SPARSITY).bfloat16()

    def benchmark_train(self) -> None:
        self.out = self._query_gradient(self.kernel.video_attention)

    def verify_train(self) -> Tensor:
        return self._query_gradient(self._reference())
