"""Workloads for `kernels benchmark`, at Llama 3.1 8B's head counts."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

HEADS, KV_HEADS, HEAD_SIZE = 32, 8, 128


class DecodeAttention(Benchmark):
    seed = 0
    uniform_lengths = (1024,) * 128
    ragged_lengths = (131072, 32768, *range(512, 3400, 97))

    def _draw(self, lengths: tuple[int, ...], kv_dtype: torch.dtype) -> None:
        with torch.device(self.device):
            q = torch.randn(len(lengths), HEADS, HEAD_SIZE, dtype=torch.bfloat16)
            k, v = torch.randn(2, sum(lengths), KV_HEADS, HEAD_SIZE, dtype=torch.bfloat16).to(kv_dtype)
            self.arguments = (q, k, v, torch.tensor([0, *lengths]).cumsum(0).int(), torch.randperm(len(k)).int())

    def _attend(self) -> None:
        self.out = self.kernel.decode_attention(*self.arguments)

    def _reference(self) -> Tensor:
        return self.kernel.reference.decode_attention(*self.arguments, precision=torch.float32).bfloat16()

    def setup_uniform(self) -> None:
        self._draw(self.uniform_lengths, torch.bfloat16)

    def setup_ragged(self) -> None:
        self._draw(self.ragged_lengths, torch.bfloat16)

    def setup_ragged_fp8(self) -> None:
        self._draw(self.ragged_lengths, torch.float8_e4m3fn)

    benchmark_uniform = benchmark_ragged = benchmark_ragged_fp8 = _attend
    verify_uniform = verify_ragged = verify_ragged_fp8 = _reference
