"""Descriptions of calls on the caches that Transformers keeps: dense ones, and pages with a block table."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import Problem
from .cases import LSE_TOLERANCE, expected_paths, output_tolerance
from .inputs import nans


@dataclass(frozen=True, kw_only=True)
class _Heads:
    queries: int = 1
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 128
    value_size: int | None = None
    dtype: torch.dtype = torch.bfloat16
    cap: float = 0.0
    has_sinks: bool = False

    @property
    def sizes(self) -> tuple[int, int]:
        return self.head_size, self.value_size or self.head_size

    def draw(self, *shape: int) -> Tensor:
        return torch.randn(shape).to(self.dtype)

    def draw_sinks(self, tokens: int) -> Tensor | None:
        """About as heavy as all the tokens together."""
        return self.draw(self.heads) + math.log(1 + tokens) if self.has_sinks else None


@dataclass(frozen=True)
class Dense(_Heads):
    batch: int
    tokens: int
    # "padded" is causal, with a run hidden at each end of each row; "least" is that as eager attention has it.
    mask: Literal["padded", "least", "scattered", "shared", "by-head"] | None = None
    # "sliced" is a view of a longer cache; "by-token" is a transposed projection, beside contiguous queries.
    layout: Literal["contiguous", "sliced", "by-token"] = "contiguous"

    def build(self, kernel: ModuleType) -> Problem:
        q = self.draw(self.batch, self.queries, self.heads, self.head_size).transpose(1, 2)
        k_cache, v_cache = map(self._cache, self.sizes)
        arguments = {"q": q.contiguous() if self.layout == "by-token" else q, "k_cache": k_cache, "v_cache": v_cache}
        scoring = {
            "sm_scale": 1.25 * self.head_size**-0.5,
            "logit_cap": self.cap,
            "sinks": self.draw_sinks(self.tokens),
        }
        return Problem(
            "decode_attention_dense",
            arguments | {"mask": self._mask()} | scoring,
            {"out": output_tolerance(self.dtype)},
            self.dtype,
            **expected_paths(q, k_cache, v_cache, is_portable=self.mask == "by-head" or not self.tokens),
        )

    def _cache(self, size: int) -> Tensor:
        if self.layout == "by-token":
            return self.draw(self.batch, self.tokens, self.kv_heads, size).transpose(1, 2)
        margin = 3 * (self.layout == "sliced")
        whole = nans(self.batch, self.kv_heads, self.tokens + 2 * margin, size, dtype=self.dtype)
        return whole[:, :, margin : margin + self.tokens].normal_()

    def _mask(self) -> Tensor | None:
        shape = (self.batch, 1, self.queries, self.tokens)
        if self.mask == "scattered":
            # Some rows see nothing.
            return torch.rand(shape) < torch.rand(*shape[:3], 1) * 1.25 - 0.25
        if self.mask == "shared":
            return (torch.rand(2 * self.tokens) < 0.5)[None, None, None, ::2]
        if self.mask == "by-head":
            bias = torch.randn(1, self.heads, self.queries, self.tokens) * 2
            return bias.masked_fill(torch.rand(bias.shape) < 0.25, -math.inf)
        if self.mask is None:
            return None
        token, ends = torch.arange(self.tokens), torch.rand(2, self.batch, 1, 1, 1) * self.tokens
        last = self.tokens - ends[1] / 4 - torch.arange(self.queries).flip(0)[:, None]
        seen = (token >= ends[0] * 0.7) & (token < last)
        return seen if self.mask == "padded" else self.draw(*shape).where(seen, torch.finfo(self.dtype).min)


@dataclass(frozen=True)
class Paged(_Heads):
    lengths: Sequence[int]  # before the new tokens; -1 for a row of padding
    appends: bool = True
    page_size: int = 16
    causal: bool = True
    window: tuple[int, int] = (-1, -1)
    by_head: bool = False  # each page keeps a head's tokens together

    def build(self, kernel: ModuleType) -> Problem:
        batch, new, longest = len(self.lengths), self.queries * self.appends, max(self.lengths, default=0)
        counts = torch.tensor([-(-(n + new) // self.page_size) * (n >= 0) for n in self.lengths], dtype=torch.int64)
        pages, width = int(counts.sum()) + 2, (longest + new) // self.page_size + 2
        table = torch.full((batch, width), -1, dtype=torch.int32)
        table[torch.arange(width) < counts[:, None]] = torch.randperm(pages, dtype=torch.int32)[: pages - 2]
        lengths = torch.tensor(self.lengths, dtype=torch.int32)
        sequence, token = (torch.arange(max(longest, 0)) < lengths[:, None]).nonzero(as_tuple=True)

        arguments: dict[str, Any] = {"q": self.draw(batch, self.queries, self.heads, self.head_size)}
        for name, size in zip("kv", self.sizes, strict=True):
            cache = nans(pages, self.page_size, self.kv_heads, size, dtype=self.dtype)
            cache = cache.transpose(1, 2).contiguous().transpose(1, 2) if self.by_head else cache
            place = table[sequence, token // self.page_size], token % self.page_size
            cache[place] = self.draw(len(token), self.kv_heads, size)
            arguments |= {f"{name}_cache": cache, name: self.draw(batch, new, self.kv_heads, size) if new else None}
        arguments |= {"cache_seqlens": lengths, "block_table": table, "causal": self.causal, "window_size": self.window}
        arguments |= {"softmax_scale": 1.25 * self.head_size**-0.5, "softcap": self.cap, "return_softmax_lse": True}
        arguments["s_aux"] = self.draw_sinks(max(longest, 0))
        outputs: dict[str, Tolerance | None] = {"out": output_tolerance(self.dtype), "lse": LSE_TOLERANCE}
        outputs |= {"k_cache": None, "v_cache": None}
        updated = ("k_cache", "v_cache")
        return Problem(
            "flash_attn_with_kvcache",
            arguments,
            outputs,
            self.dtype,
            updated=updated,
            **expected_paths(arguments["q"], arguments["k_cache"], arguments["v_cache"]),
        )
