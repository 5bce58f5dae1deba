"""Calls of `select_keys` and `select_paged_keys`.

Queries, keys and weights are small integers, so that each sum is exact in any order and on any tensor core. The kernel
and the reference then find the same logits, and must choose the same keys. Without scales many logits tie.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem

FP8 = torch.float8_e4m3fn
MOST_SCRATCH_BYTES = 1 << 30


def _small(dtype: torch.dtype, *shape: int) -> Tensor:
    return torch.randint(-3, 4, (*shape, 128), dtype=torch.int8).to(torch.bfloat16).to(dtype)


def _weights(*shape: int) -> Tensor:
    return torch.randint(-32, 33, shape) / 32


def _problem(function: str, arguments: dict[str, Any]) -> Problem:
    """The top-k has a fast path on every NVIDIA card. Only FP8 logits do, and not on all."""
    is_fp8, mixed = arguments["q"].dtype == FP8, {"portable", "ampere"}
    paths: dict[str, Any] = {
        "on_hopper": [{"hopper"} if is_fp8 else {"portable", "hopper"}],
        "on_ampere": [{"ampere"}, mixed] if is_fp8 else [mixed],
    }
    return Problem(function, arguments, {"indices": None}, most_scratch_bytes=MOST_SCRATCH_BYTES, **paths)


@dataclass(frozen=True)
class Select:
    """Each request's last queries against its own keys, causally."""

    # Of each request: its queries, and its keys.
    requests: Sequence[tuple[int, int]]
    k: int = 2048
    heads: int = 64
    dtype: torch.dtype = FP8
    max_seqlen_k: int | None = None
    has_offsets: bool = False
    # With bounds outside the keys, and keys that are NaN.
    irregular: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        starts: list[int] = []
        ends: list[int] = []
        count = 0
        for queries, length in self.requests:
            starts += [count] * queries
            count += length
            ends += range(count - queries + 1, count + 1)
        start, end = (torch.tensor(bounds, dtype=torch.int32) for bounds in (starts, ends))
        rows, keys, scales = len(starts), _small(self.dtype, count), torch.rand(count) + 0.5
        if self.irregular:
            start[1::11], start[2::11], end[3::11], end[4::11] = -(2**31), 2**31 - 1, -(2**31), 2**31 - 1
            scales[5::13] = torch.nan
        arguments = {
            "q": _small(self.dtype, rows, self.heads),
            "kv": (keys, scales) if self.dtype == FP8 else keys,
            "weights": _weights(rows, self.heads),
            "cu_seq_len_k_start": start,
            "cu_seq_len_k_end": end,
            "k": self.k,
            "max_seqlen_k": self.max_seqlen_k,
            "offsets": torch.randint(1000, (rows,), dtype=torch.int32) if self.has_offsets else None,
        }
        return _problem("select_keys", arguments)


@dataclass(frozen=True)
class SelectPaged:
    lengths: Sequence[int]
    queries: int = 1
    k: int = 2048
    heads: int = 64
    dtype: torch.dtype = FP8
    # None makes a dense cache, with no table.
    page_size: int | None = 64
    # Whether each query has its own length, or only each request.
    all_lengths: bool = True
    max_context_len: int | None = None
    has_first_keys: bool = False
    slot_page_size: int | None = None
    as_positions: bool = False
    # With lengths outside the table, and entries outside the cache after each request's last page.
    irregular: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        batch, longest = len(self.lengths), max(self.lengths, default=1)
        page_size, lengths = self.page_size or longest, torch.tensor(self.lengths, dtype=torch.int32)
        table = _shuffled_table(batch, longest, page_size)
        if self.irregular:
            lengths[0], lengths[1] = 2**31 - 1, -(2**31) + self.queries
            table[torch.arange(table.shape[1]) * page_size >= lengths[:, None]] = 2**31 - 1
        ends = lengths[:, None] + torch.arange(1 - self.queries, 1, dtype=torch.int32)
        arguments = {
            "q": _small(self.dtype, batch, self.queries, self.heads),
            "kv_cache": self._cache(table.numel(), page_size),
            "weights": _weights(batch * self.queries, self.heads),
            "context_lens": ends if self.all_lengths else lengths,
            "block_table": table if self.page_size else None,
            "k": self.k,
            "max_context_len": self.max_context_len,
            "as_positions": self.as_positions,
        }
        if self.has_first_keys:
            arguments["first_keys"] = torch.randint(-longest // 8, longest // 2, ends.shape, dtype=torch.int32)
        if self.slot_page_size:
            arguments["slot_table"] = _shuffled_table(batch, longest, self.slot_page_size)
            arguments["slot_page_size"] = self.slot_page_size
        return _problem("select_paged_keys", arguments)

    def _cache(self, pages: int, page_size: int) -> Tensor:
        keys = _small(self.dtype, pages, page_size)
        if self.dtype != FP8:
            return keys
        parts = keys.flatten(1), torch.rand(pages, page_size) + 0.5
        return torch.cat([part.view(torch.uint8) for part in parts], 1).view(pages, page_size, 1, 132)


def _shuffled_table(batch: int, length: int, page_size: int) -> Tensor:
    width = -(-length // page_size)
    return torch.randperm(batch * width).int().view(batch, width)
