"""Workloads for `kernels benchmark`, at DeepSeek-V3.2's head count and top-k."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

HEADS, HEAD_DIM, TOPK, PAGE_SIZE = 128, 576, 2048, 64


class SparseMLA(Benchmark):
    seed = 0
    prefill_tokens = 512
    decode_batch = 64
    context = 16384

    def _randn(self, *shape: int) -> Tensor:
        return torch.randn(shape, dtype=torch.bfloat16, device=self.device)

    def _indices(self, rows: int) -> Tensor:
        return torch.randint(self.context, (rows, 1, TOPK), dtype=torch.int32, device=self.device)

    def setup_prefill(self) -> None:
        q, kv = self._randn(self.prefill_tokens, HEADS, HEAD_DIM), self._randn(self.context, 1, HEAD_DIM)
        self.prefill_arguments = (q, kv, self._indices(self.prefill_tokens), HEAD_DIM**-0.5)

    def benchmark_prefill(self) -> None:
        self.out = self.kernel.flash_mla_sparse_fwd(*self.prefill_arguments)[0]

    def verify_prefill(self) -> Tensor:
        out = self.kernel.reference.flash_mla_sparse_fwd(*self.prefill_arguments, precision=torch.float32)[0]
        return out.bfloat16()

    def setup_decode(self) -> None:
        q = self._randn(self.decode_batch, 1, HEADS, HEAD_DIM)
        cache = self.kernel.quantize_k_cache(self._randn(self.context // PAGE_SIZE, PAGE_SIZE, 1, HEAD_DIM))
        self.decode_arguments = (q, cache, None, None, 512, *self.kernel.get_mla_metadata())
        self.options = {"is_fp8_kvcache": True, "indices": self._indices(self.decode_batch)}

    def benchmark_decode(self) -> None:
        self.out = self.kernel.flash_mla_with_kvcache(*self.decode_arguments, **self.options)[0]

    def verify_decode(self) -> Tensor:
        reference = self.kernel.reference.flash_mla_with_kvcache
        return reference(*self.decode_arguments, **self.options, precision=torch.float32)[0].bfloat16()
