"""Workloads for `kernels benchmark`, at the shape of Wan 14B's first feed-forward layer."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

DECODED_TOKENS = 16


class Projection(Benchmark):
    seed = 0
    rows, columns, depth = 4096, 13824, 5120

    def _draw(self) -> None:
        self.x = torch.randn(self.rows, self.depth, dtype=torch.bfloat16, device=self.device)
        # Outputs below 2, where a step of bfloat16 is within the command's tolerance.
        weights = torch.randn(self.columns, self.depth, device=self.device) * 0.1 / self.depth**0.5
        self.x_scale, weight_scale = 2688 / self.x.float().abs().max(), 2688 / weights.abs().max()
        x_codes, x_scales = self.kernel.nvfp4_quantize(self.x, self.x_scale)
        codes, scales = self.kernel.nvfp4_quantize(weights, weight_scale)
        self.weight_only = self.x[:DECODED_TOKENS], codes, scales, 1 / weight_scale
        self.both_packed = x_codes, codes.T, x_scales, scales.T, 1 / (self.x_scale * weight_scale)

    setup_decode = setup_prefill = setup_quantize = _draw

    def benchmark_decode(self) -> None:
        self.out = self.kernel.linear_fp4(*self.weight_only)

    def verify_decode(self) -> Tensor:
        return self.kernel.reference.linear_fp4(*self.weight_only)

    def benchmark_prefill(self) -> None:
        self.out = self.kernel.mm_fp4(*self.both_packed)

    def verify_prefill(self) -> Tensor:
        return self.kernel.reference.mm_fp4(*self.both_packed)

    def benchmark_quantize(self) -> None:
        self.out, _ = self.kernel.nvfp4_quantize(self.x, self.x_scale)

    def verify_quantize(self) -> Tensor:
        return self.kernel.reference.nvfp4_quantize(self.x, self.x_scale)[0]
