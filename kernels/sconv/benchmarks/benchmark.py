"""Workloads for `kernels benchmark`, at the width of Inkling's residual stream."""

import torch
from kernels.benchmark import Benchmark
from torch import Tensor

WIDTH = 4


class ShortConvolution(Benchmark):
    seed = 0
    channels = 6144
    prompts, prompt_length = 8, 2048
    batch = 256

    def _draw(self, sequences: int, length: int) -> None:
        # Small, since `kernels benchmark` compares within an absolute 0.01.
        self.x = (torch.randn(sequences * length, self.channels, device=self.device) / 8).bfloat16()
        self.weight = (torch.randn(self.channels, WIDTH, device=self.device) / 4).bfloat16()
        # A history that repeats the first token, which decode then leaves as it is however often it runs.
        self.cache = self.x[::length, None].repeat(1, WIDTH - 1, 1)
        self.slots = torch.arange(sequences, dtype=torch.int32, device=self.device)
        self.meta = self.kernel.fused_extend_sconv_metadata(
            B=sequences, T=len(self.x), cache_indices=self.slots, his_mode=self.kernel.HIS_ONES, draft_token_num=length
        )[2]

    def _expected(self) -> Tensor:
        return self.kernel.reference.causal_conv1d(self.x, self.weight, self.cache, **self.meta).bfloat16()

    verify_prefill = verify_decode = _expected

    def setup_prefill(self) -> None:
        self._draw(self.prompts, self.prompt_length)

    def benchmark_prefill(self) -> None:
        self.out = self.kernel.causal_conv1d(self.x, self.weight, self.cache, **self.meta)

    def setup_decode(self) -> None:
        self._draw(self.batch, 1)

    def benchmark_decode(self) -> None:
        mask = self.kernel.fused_decode_sconv_metadata(self.batch, self.slots)[2]["cache_mask"]
        self.out = self.kernel.fused_causal_conv1d_update_decode(self.x, self.weight, self.cache, self.slots, mask)
