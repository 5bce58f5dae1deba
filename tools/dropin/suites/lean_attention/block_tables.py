"""Descriptions of vLLM's call, from which inputs are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch

from ...parity import Tolerance
from ...problem import Problem
from .cases import LSE_TOLERANCE, expected_paths, output_tolerance
from .inputs import fill_slots, make_pools, nans


@dataclass(frozen=True)
class BlockTable:
    lengths: Sequence[int]
    heads: int = 8
    kv_heads: int = 2
    head_size: int = 128
    value_size: int | None = None  # fewer channels make the call MLA's, with the values a view of the keys
    dtype: torch.dtype = torch.bfloat16
    kv_dtype: torch.dtype | None = None
    index_dtype: torch.dtype = torch.int32
    page_size: int = 16
    pages: int | None = None  # in the cache; by default one more than the requests need
    # "flat" joins the pages into slots; "layered" has another layer's page after each of its own.
    layout: Literal["paged", "flat", "layered"] = "paged"
    splits: int = 4
    window: int | None = None
    logit_cap: float = 0.0
    varying: bool = False  # each draw has its own lengths, up to `lengths`

    def build(self, kernel: ModuleType) -> Problem:
        batch, size, value_size = len(self.lengths), self.page_size, self.value_size or self.head_size
        lengths = torch.tensor(self.lengths, dtype=torch.int64)
        if self.varying:
            lengths = (lengths * torch.rand(batch)).long()
        pages = self.pages or sum(-(-n // size) for n in self.lengths) + 1
        width = max(self.lengths, default=0) // size + 2
        in_use = torch.arange(width) * size < lengths[:, None]
        order = torch.randperm(pages)
        table = order[-1].repeat(batch, width)
        table[in_use] = order[: int(in_use.sum())]

        ahead = torch.arange(width * size) - lengths[:, None]
        request, token = ((ahead < 0) & (ahead >= -(self.window or width * size))).nonzero(as_tuple=True)
        step = size * (2 if self.layout == "layered" else 1)
        used = table[request, token // size] * step + token % size
        is_mla, kv_dtype = value_size < self.head_size, self.kv_dtype or self.dtype
        k, v = make_pools(
            pages * step, self.kv_heads, self.head_size, value_size, kv_dtype, "mla" if is_mla else "contiguous"
        )
        k_scale = fill_slots(k, used)
        v_scale = k_scale if is_mla else fill_slots(v, used)
        if self.layout != "flat":
            k, v = (x.unflatten(0, (pages, step))[:, :size] for x in (k, v))
        arguments: dict[str, Any] = {
            "q": torch.randn(batch, self.heads, self.head_size).to(self.dtype),
            "k_buffer": k,
            "v_buffer": v,
            "o": nans(batch, self.heads, value_size, dtype=self.dtype),
            "lse": nans(batch, self.heads),
            "req_to_token": table.to(self.index_dtype),
            "b_seq_len": lengths.to(self.index_dtype),
            "attn_logits": nans(batch, self.heads, self.splits, value_size + 1),
            "num_kv_splits": self.splits,
            "sm_scale": self.head_size**-0.5,
            "page_size": size,
            "logit_cap": self.logit_cap,
            # Unequal and never 1, so that a scale that is wrongly applied, or not, shows.
            "k_scale": torch.tensor(k_scale * 1.25),
            "v_scale": torch.tensor(v_scale * 0.75),
            "is_mla": is_mla,
            "sliding_window": self.window,
        }
        outputs: dict[str, Tolerance | None] = {"o": output_tolerance(self.dtype), "lse": LSE_TOLERANCE}
        paths = expected_paths(arguments["q"], k, v, from_keys=is_mla)
        return Problem("decode_attention_fwd_paged", arguments, outputs, self.dtype, in_place=True, **paths)
