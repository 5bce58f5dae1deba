"""Inputs for the indexer's logits."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import Problem

FP8 = torch.float8_e4m3fn
# DeepGEMM bounds only the cosine distance, by 1e-3. Sums of 14 bits stay far within this.
LOGITS = Tolerance(torch.float32, absolute=torch.inf, relative=0, cosine=1e-6, may_be_infinite=True)
_LEAST, _MOST = -(2**31), 2**31 - 1


def draw(*shape: int, coarse: bool) -> Tensor:
    """Coarse values are quarters below 4. Their dot products fit 14 bits, so every GPU must sum them exactly."""
    values = torch.randn(shape)
    return ((values * 4).round().clamp(-15, 15) / 4 if coarse else values).to(FP8)


def has_fp8_products(kernel: ModuleType, device: torch.device) -> bool:
    """Such a card leaves the Ampere path aside."""
    return kernel._runtime.device.describe_device(device).capability >= 89


def _problem(kernel: ModuleType, case: "Prefill | Decode", arguments: dict[str, Any], **options: Any) -> Problem:
    is_ampere = case.fast and case.heads <= 64 and not has_fp8_products(kernel, arguments["q"].device)
    options |= {"fast": case.fast, "on_ampere": [{"ampere" if is_ampere else "portable"}]}
    if "fp4" in case.function:
        arguments = {name: value for name, value in arguments.items() if name != "clean_logits"}
        arguments["q"] = (arguments["q"], None)
    return Problem(case.function, arguments, {"logits": LOGITS}, torch.float32 if case.coarse else FP8, **options)


@dataclass(frozen=True)
class Prefill:
    """Each request's last `queries` tokens against its own `keys`."""

    queries: int
    keys: int
    requests: int = 1
    heads: int = 64
    channels: int = 128
    ranges: str = "causal"  # or "whole", "random" or "wild"
    max_seqlen_k: int = 0
    cleans: bool = True
    coarse: bool = True
    function: str = "fp8_mqa_logits"
    fast: bool = True  # whether the Gluon paths suit it

    def bounds(self) -> tuple[Tensor, Tensor]:
        rows, count = self.requests * self.queries, self.requests * self.keys
        starts = (torch.arange(self.requests) * self.keys).repeat_interleave(self.queries)
        ends = starts + torch.arange(self.keys - self.queries + 1, self.keys + 1).repeat(self.requests)
        if self.ranges == "whole":
            ends = starts + self.keys
        elif self.ranges != "causal":
            starts, ends = torch.randint(count + 1, (2, rows)).sort(0).values
        if self.ranges == "wild":
            starts[::3], ends[::4] = _wild(len(starts[::3]), count), _wild(len(ends[::4]), count).flip(0)
        return starts.int(), ends.int()

    def build(self, kernel: ModuleType) -> Problem:
        rows, count = self.requests * self.queries, self.requests * self.keys
        starts, ends = self.bounds()
        arguments = {
            "q": draw(rows, self.heads, self.channels, coarse=self.coarse),
            "kv": (draw(count, self.channels, coarse=self.coarse), torch.rand(count) + 0.5),
            "weights": torch.randn(rows, self.heads),
            "cu_seq_len_k_start": starts,
            "cu_seq_len_k_end": ends,
            "clean_logits": self.cleans,
            "max_seqlen_k": self.max_seqlen_k,
        }
        by_row = ("q", "weights", "cu_seq_len_k_start", "cu_seq_len_k_end")
        return _problem(kernel, self, arguments, row_arguments=by_row)


def _wild(count: int, limit: int) -> Tensor:
    return torch.tensor([_MOST, -1, limit + 1, _LEAST, limit, 0]).repeat(count)[:count]


@dataclass(frozen=True)
class Decode:
    """Shuffled pages. Unused rows hold NaN, and unused entries of the table point outside the cache."""

    lengths: Sequence[int]
    tokens: int = 1
    heads: int = 64
    channels: int = 128
    page_size: int = 64
    per_query: bool = True  # whether `context_lens` is [batch, tokens]
    columns: int | None = None
    page_gap: int = 0  # in bytes
    is_wild: bool = False
    cleans: bool = True
    coarse: bool = True
    function: str = "fp8_paged_mqa_logits"
    fast: bool = True  # whether the Gluon paths suit it

    def pages(self) -> tuple[Tensor, Tensor]:
        """The cache and the table."""
        size, lengths = self.page_size, torch.tensor(self.lengths, dtype=torch.int64)
        first_keys = torch.arange(0, max((*self.lengths, 1)), size)
        is_used = first_keys < lengths[:, None]
        count = sum(-(-length // size) for length in self.lengths) + 1
        order = torch.randperm(count)[1:]
        table = torch.full(is_used.shape, _MOST).masked_scatter(is_used, order)
        filled = torch.zeros(count, dtype=torch.int64).index_put((order,), (lengths[:, None] - first_keys)[is_used])
        is_unused = (torch.arange(size) >= filled[:, None])[..., None]
        parts = draw(count, size, self.channels, coarse=self.coarse), torch.rand(count, size, 1) + 0.5
        flat = [part.view(torch.uint8).masked_fill(is_unused, 0xFF).flatten(1) for part in parts]
        cache = torch.cat([*flat, flat[0].new_full((count, self.page_gap), 0xFF)], 1)
        if self.is_wild:
            table.view(-1)[1::3] = _wild(len(table.view(-1)[1::3]), count)
        return cache[:, : size * (self.channels + 4)].unflatten(1, (size, 1, -1)), table.int()

    def build(self, kernel: ModuleType) -> Problem:
        batch, (cache, table) = len(self.lengths), self.pages()
        lengths = torch.tensor(self.lengths, dtype=torch.int64)
        if self.per_query:
            lengths = (lengths[:, None] + torch.arange(1 - self.tokens, 1)).clamp(min=0)
        if self.is_wild:
            lengths.view(-1)[::2] = _wild(len(lengths.view(-1)[::2]), table.shape[1] * self.page_size)
        arguments = {
            "q": draw(batch, self.tokens, self.heads, self.channels, coarse=self.coarse),
            "kv_cache": cache,
            "weights": torch.randn(batch * self.tokens, self.heads),
            "context_lens": lengths.int(),
            "block_table": table,
            "schedule_meta": kernel.get_paged_mqa_logits_metadata(lengths.int(), self.page_size, 132),
            "max_context_len": max((*self.lengths, 1)) if self.columns is None else self.columns,
            "clean_logits": self.cleans,
        }
        return _problem(kernel, self, arguments)
