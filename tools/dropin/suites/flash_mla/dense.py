"""Descriptions of dense decode calls, from which inputs are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import Problem
from .cases import DECODE_LSE, Scores, Strides, decode_scratch, on_ampere, shape_scores, split_cache, with_strides

_GARBAGE_PAGE = 2147480000


def dense_problem(kernel: ModuleType, fast: bool = True, unit: float = 1.0, **arguments: Any) -> Problem:
    """A dense call of `flash_mla_with_kvcache`, under FlashMLA's tolerances for keys `unit` times its own."""
    dtype = arguments["q"].dtype
    return Problem(
        "flash_mla_with_kvcache",
        {"head_dim_v": 512, "tile_scheduler_metadata": kernel.get_mla_metadata()[0], **arguments},
        {"out": Tolerance(dtype, 8e-4 * unit, 2.01 / 128, 5e-6), "lse": DECODE_LSE},
        precision=dtype,
        row_arguments=("q", "block_table", "cache_seqlens", "cache_leftpad"),
        fast=fast,
        on_ampere=on_ampere(fast),
        most_scratch_bytes=decode_scratch(arguments),
    )


@dataclass(frozen=True)
class Dense:
    """Each draw deals the lengths to other requests. Unused slots hold NaN, and unused table entries garbage."""

    lengths: Sequence[int]
    s_q: int = 1
    heads: int = 16
    kv_heads: int = 1
    head_dim: int = 576
    page_size: int = 64
    causal: bool = True
    scale: float | None = None
    scores: Scores = "plain"
    strides: Strides = "contiguous"
    dtype: torch.dtype = torch.bfloat16
    batch_invariant: bool = False
    unused_pages: int = 1  # they come first
    leftpad: Sequence[int] | None = None  # for each length, which counts it
    rope_apart: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        batch = len(self.lengths)
        order = torch.randperm(batch)
        lengths = torch.tensor(self.lengths, dtype=torch.int32)[order]
        leftpad = torch.tensor(self.leftpad or [0] * batch, dtype=torch.int32)[order]
        q = torch.randn(batch, self.s_q, self.heads, self.head_dim, dtype=self.dtype).div_(10)
        shape_scores(q, self.scores, self.scale or self.head_dim**-0.5)
        cache, table = self._cache(leftpad, lengths)
        arguments: dict[str, Any] = {"k_cache": with_strides(cache, self.strides)}
        if self.rope_apart:
            arguments |= split_cache(cache, self.strides)
        if self.leftpad is not None:
            arguments["cache_leftpad"] = leftpad
        return dense_problem(
            kernel,
            fast=self.strides == "contiguous" if self.rope_apart else self.strides != "unaligned",
            q=with_strides(q, self.strides),
            **arguments,
            block_table=with_strides(table, self.strides),
            cache_seqlens=lengths,
            softmax_scale=self.scale,
            causal=self.causal,
            batch_invariant=self.batch_invariant,
        )

    def _cache(self, leftpad: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        longest = max(self.lengths, default=0)
        page_starts = torch.arange(0, longest + self.page_size, self.page_size)
        needed = (page_starts < lengths[:, None]) & (page_starts + self.page_size > leftpad[:, None])
        count = int(needed.sum())
        table = torch.full(needed.shape, _GARBAGE_PAGE, dtype=torch.int32)
        table[needed] = pages = torch.randperm(count, dtype=torch.int32) + self.unused_pages

        request, column = needed.nonzero()[pages.argsort()].T
        positions = (page_starts[column, None] + torch.arange(self.page_size))[..., None]
        cache = torch.empty(self.unused_pages + count, self.page_size, self.kv_heads, self.head_dim, dtype=self.dtype)
        cache[: self.unused_pages] = math.nan
        keys = cache[self.unused_pages :].normal_(std=0.1)
        if self.scores == "rising":
            keys[..., -1] = 0.05 + 0.3 * positions / longest
        unused = (positions >= lengths[request, None, None]) | (positions < leftpad[request, None, None])
        keys.masked_fill_(unused[..., None], math.nan)
        return cache, table


def in_fp8(kernel: ModuleType, problem: Problem, as_vllm: bool = True) -> Problem:
    """A call of bfloat16 dense decode, with `q` and the cache quantised by scales that are not powers of two."""
    arguments = dict(problem.arguments)
    for name, descale, factor in (("q", "descale_q", 0.037), ("k_cache", "descale_k", 0.021)):
        x = arguments[name]
        # The same strides and the same distance from an aligned address, in elements.
        codes = x.new_empty(x.untyped_storage().nbytes() // 2, dtype=torch.float8_e4m3fn)
        arguments[name] = codes.as_strided(x.shape, x.stride(), x.storage_offset()).copy_(x / factor)
        arguments[descale] = x.new_full((1,), factor, dtype=torch.float32)
    cache = arguments["k_cache"]
    fast = problem.fast and (cache.is_contiguous() or None)
    problem = replace(problem, arguments=arguments, fast=fast, on_ampere=on_ampere(fast))
    if not as_vllm:
        return problem
    del arguments["batch_invariant"]
    metadata = kernel.get_mla_metadata_dense_fp8(arguments["cache_seqlens"], 1, cache.shape[2])
    arguments["tile_scheduler_metadata"], arguments["num_splits"] = metadata
    return replace(problem, function="flash_mla_with_kvcache_fp8")


@dataclass(frozen=True)
class DenseFp8:
    case: Dense
    as_vllm: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        return in_fp8(kernel, self.case.build(kernel), self.as_vllm)
