"""Inputs for the top-k functions."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem

I32 = torch.int32
_MOST_FAST_K = 4096


def _among(*choices: float) -> Callable[[int], Tensor]:
    return lambda n: torch.tensor(choices)[torch.randint(len(choices), (n,))]


def _any_bits(n: int) -> Tensor:
    return torch.randint(-(2**31), 2**31, (n,)).to(I32).view(torch.float32)


# Each makes one row of n scores.
PATTERNS: dict[str, Callable[[int], Tensor]] = {
    "normal": torch.randn,
    "clustered": lambda n: 1 + 0.245 * torch.rand(n),
    "adjacent": lambda n: 1 + torch.randint(40, (n,)) * 2.0**-23,
    "equal": lambda n: torch.full((n,), 3.0),
    "rising": lambda n: torch.arange(n) - n / 2,
    "falling": lambda n: -torch.arange(n).float(),
    "bursts": lambda n: torch.randn(n // 256 + 1).repeat_interleave(256)[:n] + 0.01 * torch.randn(n),
    "rectified": lambda n: (torch.randn(n) - 2.5).relu(),
    "below-half": lambda n: -1e5 * (1 + torch.rand(n)),
    "zeros": _among(0.0, -0.0, 0.0, -0.0, -1e-45),
    "special": _among(math.nan, -math.nan, math.inf, -math.inf, 0.0, -0.0, 1e-45, 3e38, -3e38),
    "masked": lambda n: torch.randn(n).where(torch.rand(n) < 0.01, _among(math.nan, -math.inf)(n)),
    "nan": lambda n: torch.full((n,), math.nan),
    "any-bits": _any_bits,
}


@dataclass(frozen=True)
class TopK:
    """A call of any of the functions. `_arguments` lists the forms."""

    form: str
    rows: int
    columns: int
    k: int
    patterns: Sequence[str] = ("normal",)  # which the rows take in turn
    dtype: torch.dtype = torch.float32
    # "full", "causal", "mixed" from half of the columns to all, or "edges": those near 0, k and the columns first.
    lengths: str = "mixed"
    has_starts: bool = False
    page_size: int = 1
    tie_break: int = 0
    group: int = 1  # rows for each request

    def build(self, kernel: ModuleType) -> Problem:
        starts = torch.randint(self.columns // 8 + 1, (self.rows,), dtype=I32) * self.has_starts
        lengths = self._lengths(starts)
        function, arguments = self._arguments(self._scores(starts, lengths), starts, lengths)
        written: list[str] = [name for name in ("out", "out_raw_indices", "raw_topk_indices") if name in arguments]
        fast = self.k <= _MOST_FAST_K
        return Problem(
            function,
            arguments,
            dict.fromkeys(written or ["indices"]),
            in_place=bool(written),
            fast=fast,
            on_ampere=({"ampere" if fast else "portable"},),
        )

    def _lengths(self, starts: Tensor) -> Tensor:
        rows, columns, k = self.rows, self.columns, self.k
        if self.lengths == "full":
            return columns - starts
        if self.lengths == "causal":
            return torch.arange(columns - rows + 1, columns + 1, dtype=I32) - starts
        lengths = torch.randint(columns // 2, columns + 1, (rows,), dtype=I32).minimum(columns - starts)
        if self.lengths == "edges":
            edges = [0, 2**31 - 1, k + 1, -(2**31), k, 1, k - 1, columns + 1, -1][:rows]
            lengths[: len(edges)] = torch.tensor(edges)
        return lengths

    def _scores(self, starts: Tensor, lengths: Tensor) -> Tensor:
        """The columns outside a row would win, if they were read."""
        if tuple(self.patterns) == ("normal",):
            scores = torch.randn(self.rows, self.columns)
        else:
            scores = torch.empty(self.rows, self.columns)
            for row in range(self.rows):
                scores[row] = PATTERNS[self.patterns[row % len(self.patterns)]](self.columns)
        positions = torch.arange(self.columns, dtype=I32) - starts[:, None]
        return scores.masked_fill_((positions < 0) | (positions >= lengths[:, None]), math.inf).to(self.dtype)

    def _table(self, requests: int) -> Tensor:
        pages = -(-self.columns // self.page_size)
        return torch.randperm(requests * pages, dtype=I32).view(requests, pages)

    def _arguments(self, scores: Tensor, starts: Tensor, lengths: Tensor) -> tuple[str, dict[str, Any]]:
        rows, k, requests = self.rows, self.k, -(-self.rows // self.group)
        offsets, out = torch.arange(rows, dtype=I32) * self.columns, torch.zeros(rows, k, dtype=I32)
        common = {"lengths": lengths, "row_starts": starts if self.has_starts else None}
        flashinfer = {"input": scores, **common, "k": k, "tie_break": self.tie_break}
        sglang = {"score": scores, **common, "topk": k}
        vllm = {"logits": scores, "raw_topk_indices": out, "num_rows": rows, "topk_tokens": k}
        vllm |= {"stride0": scores.stride(0), "stride1": 1}
        if self.form in ("paged", "every-keyword"):
            paged = flashinfer | {"src_page_table": self._table(requests), "page_size": self.page_size}
            if self.form == "every-keyword":
                paged |= {"row_to_batch": torch.randint(max(requests, 1), (rows,), dtype=I32)}
                paged |= {"page_table_row_starts": torch.randint(3, (rows,), dtype=I32)}
                paged |= {"deterministic": True, "dsa_graph_safe": True, "out": out, "out_raw_indices": out.clone()}
            return "top_k_page_table_transform", paged
        if self.form == "grouped":
            first_rows = (torch.arange(requests + 1, dtype=I32) * self.group).clamp(max=rows)
            paged = {"page_table_size_1": self._table(requests), "cu_seqlens_q": first_rows}
            return "fast_topk_transform_fused", sglang | paged
        if self.form in ("decode", "decode-flat"):
            each = lengths.view(requests, self.group)
            seq_lens = each if self.form == "decode" else each.amin(1)
            return "top_k_per_row_decode", vllm | {"next_n": self.group, "seq_lens": seq_lens}
        ends = (starts.long() + lengths).clamp(max=2**31 - 1).to(I32)
        calls: dict[str, tuple[str, dict[str, Any]]] = {
            "ragged": ("top_k_ragged_transform", flashinfer | {"offsets": offsets}),
            "plain": ("fast_topk_v2", sglang),
            "shifted": ("fast_topk_transform_ragged_fused", sglang | {"topk_indices_offset": offsets}),
            "prefill": ("top_k_per_row_prefill", vllm | {"cu_seqlen_ks": starts, "cu_seqlen_ke": ends}),
        }
        return calls[self.form]
