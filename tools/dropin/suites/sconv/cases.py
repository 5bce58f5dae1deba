"""Descriptions of calls with SGLang's interface, from which inputs are drawn."""

from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import Problem
from .inputs import Layer, laid_out

METADATA = ("query_start_loc", "has_initial_state", "cache_mask", "safe_idx", "cu", "si")


def output_tolerance(dtype: torch.dtype) -> Tolerance:
    """SGLang's test has no tolerance. This admits one rounding of a float32 result, but not two."""
    return Tolerance(dtype, absolute=2e-5, relative=0.6 * torch.finfo(dtype).eps, cosine=1e-5)


def _writing_problem(function: str, arguments: dict[str, Any], written: str = "sconv_cache") -> Problem:
    return Problem(function, arguments, {written: None}, pathless=True, updated=[written])


def _shuffled(lengths: Sequence[int]) -> Tensor:
    return torch.tensor(lengths, dtype=torch.int64)[torch.randperm(len(lengths))]


def _starts(lengths: Tensor) -> Tensor:
    return torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])


@dataclass(frozen=True)
class DecodeMetadata(Layer):
    batch: int

    def build(self, kernel: ModuleType) -> Problem:
        arguments = {"B": self.batch, "cache_indices": self.indices(self.draw_rows(self.batch)[0])}
        return Problem("fused_decode_sconv_metadata", arguments, dict.fromkeys(METADATA), pathless=True)


@dataclass(frozen=True)
class ExtendMetadata(Layer):
    lengths: Sequence[int]  # all equal in mode 3
    mode: int
    surplus: int = 0  # tokens beyond the last sequence
    spare_rows: int = 3

    def build(self, kernel: ModuleType) -> Problem:
        batch, lengths = len(self.lengths), _shuffled(self.lengths)
        rows = batch + self.spare_rows
        arguments: dict[str, Any] = {"B": batch, "T": sum(self.lengths) + self.surplus, "his_mode": self.mode}
        arguments["cache_indices"] = self.indices(self.draw_rows(rows)[0])
        if self.mode == 3:
            arguments["draft_token_num"] = self.lengths[0]
        else:
            arguments["extend_seq_lens"] = lengths.to(self.index_dtype)
        if self.mode in (1, 2):
            seen = torch.randint(-1, 3, (rows,))
            seen[:batch] += lengths * (self.mode == 2)
            arguments["his_src"] = self.indices(seen)
        return Problem("fused_extend_sconv_metadata", arguments, dict.fromkeys(METADATA), pathless=True)


@dataclass(frozen=True)
class Prefill(Layer):
    lengths: Sequence[int]
    surplus: int = 0
    activation: str | None = None
    residual: bool = True
    is_decode: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        batch, tokens = len(self.lengths), sum(self.lengths) + self.surplus
        slots, has_history, _ = self.draw_rows(batch)
        starts = _starts(_shuffled(self.lengths))
        meta = kernel.precompute_helion_extend_metadata(batch, tokens, self.width, slots, has_history, starts)
        arguments = {
            "x": self.draw(tokens, self.channels),
            "weight": self.draw(self.channels, self.width),
            "sconv_cache": self.draw_cache(meta["safe_idx"]) if self.is_decode else self.draw_cache(slots, has_history),
            **{name: laid_out(tensor, self.layout) for name, tensor in meta.items()},
            "activation": self.activation,
            "use_residual": self.residual,
            "is_decode": self.is_decode,
        }
        return Problem("causal_conv1d", arguments, {"y": output_tolerance(self.dtype)}, self.dtype, pathless=True)


@dataclass(frozen=True)
class Update(Layer):
    lengths: Sequence[int]

    def build(self, kernel: ModuleType) -> Problem:
        slots, has_history, _ = self.draw_rows(len(self.lengths))
        arguments = {
            "x": self.draw(sum(self.lengths), self.channels),
            "sconv_cache": self.draw_cache(slots, has_history),
            "cache_indices": self.indices(slots),
            "has_initial_state": self.flags(has_history),
            "query_start_loc": self.indices(_starts(_shuffled(self.lengths))),
        }
        return _writing_problem("update_sconv_cache", arguments)


@dataclass(frozen=True)
class Decode(Layer):
    batch: int
    activation: str | None = None
    residual: bool = True
    tracked_rows: int | None = None  # the length of the tracking tensors
    flat_mask: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        slots, has_history, spare_slots = self.draw_rows(self.batch)
        arguments = {
            "x": self.draw(self.batch, self.channels),
            "weight": self.draw(self.channels, self.width),
            "sconv_cache": self.draw_cache(slots, has_history),
            "cache_indices": self.indices(slots),
            "cache_mask": self.flags(has_history if self.flat_mask else has_history[:, None, None]),
            "activation": self.activation,
            "use_residual": self.residual,
        }
        if self.tracked_rows is not None:
            # Past their ends, both continue with rows that ask for tracking.
            rows = torch.arange(self.batch)
            arguments["track_mask"] = self.flags((rows != 1) & (rows != 5))[: self.tracked_rows]
            arguments["track_indices"] = self.indices(spare_slots.masked_fill(rows == 2, -1))[: self.tracked_rows]
        outputs = {"y": output_tolerance(self.dtype), "sconv_cache": None}
        function = "fused_causal_conv1d_update_decode"
        return Problem(function, arguments, outputs, self.dtype, pathless=True, updated=["sconv_cache"])


@dataclass(frozen=True)
class SaveWindows(Layer):
    batch: int
    drafts: int
    spare_drafts: int = 0
    flat: bool = False
    scattered: bool = False  # each sequence names its row of the output, and one in four names none

    def build(self, kernel: ModuleType) -> Problem:
        slots = self.draw_rows(self.batch + 1)[0]
        hidden_states = self.draw(self.batch, self.drafts + self.spare_drafts, self.channels)
        hidden_states[:, self.drafts :] = torch.nan
        arguments = {
            "sconv_cache": self.draw_cache(slots),
            "hidden_states": hidden_states.flatten(0, 1) if self.flat else hidden_states,
            "cache_indices": self.indices(slots),
            "intermediate_out": self.draw(self.batch + 1, self.drafts, self.width - 1, self.channels),
            "batch_size": self.batch,
            "draft_token_num": self.drafts,
        }
        if self.scattered:
            rows = torch.randperm(self.batch + 1)
            rows[1::4] = -1
            arguments["out_rows"] = self.indices(rows)
        return _writing_problem("save_intermediate_conv_windows", arguments, "intermediate_out")


@dataclass(frozen=True)
class GatherScatter(Layer):
    batch: int
    tokens: int = 100
    row_dtype: torch.dtype = torch.int64

    def build(self, kernel: ModuleType) -> Problem:
        slots, mask, _ = self.draw_rows(self.batch)
        rows = torch.randint(self.tokens, (self.batch, self.width - 1))
        arguments = {
            "hidden_states": self.draw(self.tokens, self.channels),
            "sconv_cache": self.draw_cache(slots),
            "track_conv_indices": laid_out(rows.masked_fill(~mask[:, None], -1 << 30).to(self.row_dtype), self.layout),
            "mask": self.flags(mask),
            "dst_indices": self.indices(slots),
        }
        return _writing_problem("fused_gather_scatter_to_sconv_cache", arguments)


@dataclass(frozen=True)
class AcceptDrafts(Layer):
    batch: int
    drafts: int
    tracking: bool = False
    flat: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        slots, crossed, spare_slots = self.draw_rows(self.batch)
        hidden_states = self.draw(self.batch, self.drafts, self.channels)
        accepted, steps = (torch.randperm(self.batch) % (self.drafts + 2) - 1 for _ in range(2))
        arguments = {
            "hidden_states": hidden_states.flatten(0, 1) if self.flat else hidden_states,
            "sconv_cache": self.draw_cache(slots),
            "cache_indices": self.indices(slots),
            "num_accept_tokens": self.indices(accepted),
            "draft_token_num": self.drafts,
            "do_tracking": self.tracking,
            "crossed": self.flags(crossed),
            "track_step": self.indices(steps),
            "mamba_track_indices": self.indices(spare_slots.masked_fill(torch.arange(self.batch) == 2, -1)),
        }
        return _writing_problem("fused_draft_extend_sconv_cache", arguments)
