"""Descriptions of calls of the cache functions, from which inputs are drawn."""

from dataclasses import dataclass
from types import ModuleType

import torch

from ...problem import Problem
from .cases import Strides, with_strides
from .formats import make_named_cache
from .inputs import make_cache


@dataclass(frozen=True)
class Quantize:
    blocks: int
    page_size: int
    head_dim: int
    strides: Strides = "contiguous"
    kv_format: str | None = None

    def build(self, kernel: ModuleType) -> Problem:
        k = torch.randn(self.blocks, self.page_size, 1, self.head_dim // 64, 64)
        k = (k * 10 ** (torch.rand(*k.shape[:-1], 1) * 8 - 5)).flatten(3).bfloat16()
        arguments = {"k": with_strides(k, self.strides), "kv_format": self.kv_format}
        return Problem("quantize_k_cache", arguments, {"cache": None}, pathless=True)


@dataclass(frozen=True)
class Dequantize:
    blocks: int
    page_size: int
    head_dim: int
    misalignment: int = 0
    kv_format: str | None = None

    def build(self, kernel: ModuleType) -> Problem:
        used = torch.rand(self.blocks, self.page_size) < 0.9
        if self.kv_format is None:
            cache = make_cache(used, self.head_dim, "mixed", 1.0, False, self.misalignment)
        else:
            cache = make_named_cache(kernel, self.kv_format, used, "mixed", 1.0, self.misalignment)
        return Problem(
            "dequantize_k_cache", {"k_cache": cache, "kv_format": self.kv_format}, {"k": None}, pathless=True
        )


@dataclass(frozen=True)
class Append:
    tokens: int = 3
    head_dim: int = 576
    blocks: int | None = None  # by default one for each token
    page_size: int = 4
    kv_format: str | None = None

    def build(self, kernel: ModuleType) -> Problem:
        blocks = self.tokens if self.blocks is None else self.blocks
        arguments = {
            "k_cache": kernel.allocate_k_cache(blocks, self.page_size, self.head_dim, kv_format=self.kv_format),
            "kv_format": self.kv_format,
            "k": torch.randn(self.tokens, 1, self.head_dim, dtype=torch.bfloat16),
            "slots": torch.randperm(blocks * self.page_size)[: self.tokens],
        }
        return Problem("append_k_cache", arguments, {"k_cache": None}, pathless=True, updated=["k_cache"])
