"""Descriptions of calls with Transformers' interface, from which inputs are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import OUTPUT_GRADIENT, Problem
from .cases import output_tolerance

_DIFFERENTIABLE = ("hidden_states", "weight", "bias", "initial_states")


@dataclass(frozen=True)
class _Batch:
    batch: int
    channels: int
    length: int
    width: int = 4
    dtype: torch.dtype = torch.float32
    weight_dtype: torch.dtype | None = None
    channels_last: bool = True
    bias: bool = False
    activation: str | None = None

    def _draw_tokens(self) -> Tensor:
        tokens = torch.randn(self.batch, self.length, self.channels, dtype=self.dtype).mT
        return tokens if self.channels_last else tokens.contiguous()

    def _operands(self) -> dict[str, Any]:
        dtype = self.weight_dtype or self.dtype
        return {
            "hidden_states": self._draw_tokens(),
            "weight": torch.randn(self.channels, self.width, dtype=dtype),
            "bias": torch.randn(self.channels, dtype=dtype) if self.bias else None,
            "activation": self.activation,
        }


@dataclass(frozen=True)
class Dense(_Batch):
    dilation: int = 1
    packed: bool = False
    differentiated: bool = True
    lengths: Sequence[int] | None = None  # of packed sequences, through all rows, for `cu_seq_lens_q`
    history_dtype: torch.dtype | None = None  # of `initial_states`, if there are any
    final_states: bool = False

    def build(self, kernel: ModuleType) -> Problem:
        arguments: dict[str, Any] = self._operands() | {"dilation": self.dilation}
        if self.packed:
            arguments["seq_idx"] = (torch.rand(self.batch, self.length) < 0.2).cumsum(1, dtype=torch.int32)
        if self.lengths is not None:
            arguments["cu_seq_lens_q"] = torch.tensor([0, *self.lengths]).cumsum(0, dtype=torch.int32)
        if self.history_dtype is not None:
            kept = (self.width - 1) * self.dilation
            arguments["initial_states"] = torch.randn(self.batch, kept, self.channels, dtype=self.history_dtype).mT
        problem = Problem("causal_conv1d_fn", arguments, {"y": output_tolerance(self.dtype)}, self.dtype, pathless=True)
        if self.final_states:
            arguments["return_final_states"] = True
            problem.outputs["final_states"] = output_tolerance(self.dtype)
        if self.differentiated:
            arguments[OUTPUT_GRADIENT] = self._draw_tokens()
            problem.differentiated = [name for name in _DIFFERENTIABLE if arguments.get(name) is not None]
            for name in problem.differentiated:
                problem.outputs[f"{name} gradient"] = Tolerance(arguments[name].dtype, math.inf, 0.0, cosine=1e-5)
        return problem


@dataclass(frozen=True)
class Step(_Batch):
    kept: int = 4
    state_dtype: torch.dtype | None = None
    ring: bool = False
    indexed: bool = False  # with spare slots, and padding in every third row

    def build(self, kernel: ModuleType) -> Problem:
        slots = self.batch + 2 * self.indexed
        state = torch.randn(slots, self.channels, self.kept, dtype=self.state_dtype or self.dtype)
        if not self.ring:
            state[..., : self.kept - self.width + 1] = torch.nan
        outputs = {"y": output_tolerance(self.dtype), "conv_state": None}
        arguments = self._operands() | {"conv_state": state}
        if self.ring:
            arguments["cache_seqlens"] = torch.randint(3 * self.kept, (self.batch,), dtype=torch.int32)
        if self.indexed:
            indices = torch.randperm(slots, dtype=torch.int32)[: self.batch]
            arguments["conv_state_indices"] = indices.masked_fill(torch.arange(self.batch) % 3 == 1, -1)
        return Problem("causal_conv1d_update", arguments, outputs, self.dtype, pathless=True, updated=["conv_state"])
