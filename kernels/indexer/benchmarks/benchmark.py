"""Workloads for `kernels benchmark`: DeepSeek-V3.2's indexer, from queries to indices."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

PAGE_SIZE = 64


class Indexer(Benchmark):
    seed = 0
    heads, k = 64, 2048
    queries, batch, length = 2048, 64, 32768

    def _codes(self, *shape: int) -> Tensor:
        # Small integers have exact sums, so the reference chooses the same keys.
        return torch.randint(-3, 4, (*shape, 128), device=self.device).bfloat16().to(torch.float8_e4m3fn)

    def _weights(self, rows: int) -> Tensor:
        return torch.randint(-8, 9, (rows, self.heads), device=self.device) / 8

    def setup_prefill(self) -> None:
        kv = self._codes(self.length), torch.rand(self.length, device=self.device) + 0.5
        ends = torch.arange(self.length - self.queries, self.length, dtype=torch.int32, device=self.device) + 1
        q, weights = self._codes(self.queries, self.heads), self._weights(self.queries)
        self.arguments = (q, kv, weights, torch.zeros_like(ends), ends, self.k)

    def benchmark_prefill(self) -> None:
        self.out = self.kernel.select_keys(*self.arguments)

    def verify_prefill(self) -> Tensor:
        return self.kernel.reference.select_keys(*self.arguments)

    def setup_decode(self) -> None:
        pages = self.batch * self.length // PAGE_SIZE
        parts = self._codes(pages, PAGE_SIZE).flatten(1), torch.rand(pages, PAGE_SIZE, device=self.device) + 0.5
        cache = torch.cat([part.view(torch.uint8) for part in parts], 1).view(pages, PAGE_SIZE, 1, 132)
        table = torch.randperm(pages, device=self.device).int().view(self.batch, -1)
        q, weights = self._codes(self.batch, 1, self.heads), self._weights(self.batch)
        self.arguments = (q, cache, weights, table.new_full((self.batch,), self.length), table, self.k)

    def benchmark_decode(self) -> None:
        self.out = self.kernel.select_paged_keys(*self.arguments)

    def verify_decode(self) -> Tensor:
        return self.kernel.reference.select_paged_keys(*self.arguments)
