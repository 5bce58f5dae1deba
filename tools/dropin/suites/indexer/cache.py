"""Calls of the key cache's writers and gather."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from types import ModuleType

import torch
from torch import Tensor

from ...problem import Problem


def random_cache(pages: int, page_size: int, rank: int = 3, padding: int = 0) -> Tensor:
    """Of random bytes, so that a stray or missing write shows. `padding` is in bytes after each page."""
    flat = torch.randint(256, (pages, page_size * 132 + padding), dtype=torch.uint8)[:, : page_size * 132]
    return flat.unflatten(1, {2: (page_size * 132,), 3: (page_size, 132), 4: (page_size, 1, 132)}[rank])


@dataclass(frozen=True)
class Write:
    tokens: int
    # vLLM's `kv_cache_dtype`, or None for SGLang's writer.
    scale_format: str | None = "ue8m0"
    page_size: int = 64
    dtype: torch.dtype = torch.bfloat16
    slot_dtype: torch.dtype = torch.int64
    rank: int = 3
    padding: int = 0
    # With slots outside the cache, keys of every magnitude, and keys that are zero, infinite or NaN.
    irregular: bool = True

    def build(self, kernel: ModuleType) -> Problem:
        pages = self.tokens // self.page_size + 2
        keys, slots = torch.randn(self.tokens, 128), torch.randperm(pages * self.page_size)[: self.tokens]
        if self.irregular:
            keys *= torch.exp2(torch.randint(-24, 12, (self.tokens, 1)) - torch.randint(14, keys.shape))
            keys[3::29], keys[4::29, 5], keys[6::29, 77] = 0, torch.inf, torch.nan
            limits = torch.iinfo(self.slot_dtype)
            slots[2::17], slots[5::17], slots[7::17], slots[8::17] = -1, pages * self.page_size, limits.max, limits.min
        cache = random_cache(pages, self.page_size, self.rank, self.padding)
        keys, slots = keys.to(self.dtype), slots.to(self.slot_dtype)
        if self.scale_format is None:
            function, name = "fused_store_index_k_cache", "index_k_with_scale"
            arguments = {"key": keys, name: cache, "out_cache_loc": slots, "page_size": self.page_size}
        else:
            function, name = "indexer_k_quant_and_cache", "kv_cache"
            arguments = {"k": keys, name: cache, "slot_mapping": slots}
            arguments |= {"quant_block_size": 128, "kv_cache_dtype": self.scale_format}
        return Problem(function, arguments, {name: None}, pathless=True, updated=(name,))


@dataclass(frozen=True)
class Gather:
    lengths: Sequence[int]
    page_size: int = 64
    rank: int = 3
    padding: int = 0
    float_scales: bool = False
    # The destination's rows beyond the requests' keys. It may be negative.
    spare_rows: int = 0
    # With pages outside the cache, and a table too narrow for the longest request.
    irregular: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        batch, width = len(self.lengths), -(-max(self.lengths, default=0) // self.page_size)
        pages, rows = batch * width + 1, sum(self.lengths) + self.spare_rows
        table = torch.randperm(pages)[1:].int().view(batch, width)
        if self.irregular:
            table.view(-1)[1::7], table.view(-1)[2::7], table.view(-1)[4::7] = -1, pages, 2**31 - 1
            table = table[:, :-1]
        codes, scales = (torch.randint(256, (rows, size), dtype=torch.uint8) for size in (128, 4))
        arguments = {
            "kv_cache": random_cache(pages, self.page_size, self.rank, self.padding),
            "dst_k": codes.view(torch.float8_e4m3fn),
            "dst_scale": scales.view(torch.float32)[:, 0] if self.float_scales else scales,
            "block_table": table,
            "cu_seq_lens": torch.tensor(list(accumulate(self.lengths, initial=0)), dtype=torch.int32),
        }
        outputs = dict.fromkeys(("dst_k", "dst_scale"))
        return Problem("cp_gather_indexer_k_quant_cache", arguments, outputs, pathless=True, updated=tuple(outputs))
