"""Descriptions of vsa's calls, from which inputs are drawn."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from ...problem import Problem
from .inputs import (
    Scores,
    Strides,
    draw_mask,
    draw_scores,
    exactly_pooled,
    lay_out,
    normal,
    real_slots,
    shuffled_lists,
    uniform,
)
from .problems import WithLseLoss, attention_problem, pooling_problem, topk_problem

QKV = ("q", "k", "v")

# Means this large make the coarse branch as visible in the results as the sparse one.
_SPREAD = 0.7


def _int32(values: Sequence[int]) -> Tensor:
    return torch.tensor(values, dtype=torch.int32)


@dataclass(frozen=True)
class Pool:
    sizes: Sequence[int]
    block: int = 64
    batch: int = 1
    heads: int = 2
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    strides: Strides = "contiguous"

    def build(self, kernel: ModuleType) -> Problem:
        """The padding holds noise, which must be counted."""
        x, grad = (
            lay_out(normal((self.batch, self.heads, rows, self.dim)).to(self.dtype), self.strides)
            for rows in (len(self.sizes) * self.block, len(self.sizes))
        )
        return pooling_problem(x, _int32(self.sizes), self.block, grad)


@dataclass(frozen=True)
class TopK:
    shape: Sequence[int]
    topk: int
    scores: Scores = "random"
    dtype: torch.dtype = torch.bfloat16
    strides: Strides = "contiguous"

    def build(self, kernel: ModuleType) -> Problem:
        return topk_problem(lay_out(draw_scores(self.shape, self.dtype, self.scores), self.strides), self.topk)


@dataclass(frozen=True)
class MapToIndex:
    shape: Sequence[int]

    def build(self, kernel: ModuleType) -> Problem:
        outputs: dict[str, Any] = {"indices": None, "counts": None}
        return Problem("_map_to_index", {"block_map": draw_mask(self.shape, 0.6)}, outputs, pathless=True)


@dataclass(frozen=True, kw_only=True)
class _Attention:
    batch: int = 1
    heads: int = 1
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    block: int = 64
    bshd: bool = False
    strides: Strides = "contiguous"
    differentiated: Sequence[str] = QKV

    def _finish(self, x: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        return lay_out((x.transpose(1, 2) if self.bshd else x).to(dtype or self.dtype), self.strides)


@dataclass(frozen=True)
class Sparse(_Attention):
    """Block-sparse attention. The padding of its keys and values holds NaN."""

    sizes: Sequence[int]
    query_blocks: int
    density: float = 0.6
    # A dtype asks for indices of it.
    selection: Literal["map", "one-map"] | torch.dtype = "map"
    scores: Literal["plain", "x4", "x16", "rising"] = "plain"
    zero_gradients: bool = False  # the gradient ends early in most blocks, and is wholly zero in some
    lse_loss: bool = False  # in every row, even where the output's gradient is zero
    expanded: bool = False  # all heads share their keys, values and gradient

    def build(self, kernel: ModuleType) -> Problem:
        sizes = _int32(self.sizes)
        queries, keys = (
            (self.batch, self.heads, blocks * self.block, self.dim) for blocks in (self.query_blocks, len(sizes))
        )
        q, k = self._shape_scores(normal(queries), normal(keys))
        k, v = (x.where(real_slots(sizes, self.block), torch.nan) for x in (k, normal(keys)))
        grad = normal(queries)
        if self.zero_gradients:
            ends = itertools.islice(itertools.cycle((17, self.block, 0, 1, 48, 15, 0, 63, 16)), self.query_blocks)
            grad *= real_slots(_int32(list(ends)), self.block)
        q, k, v, grad = map(self._finish, (q, k, v, grad))
        if self.expanded:
            k, v, grad = (x.narrow(2 if self.bshd else 1, 0, 1).expand_as(x) for x in (k, v, grad))
        function, selection = self._select()
        arguments = {"q": q, "k": k, "v": v, **selection, "variable_block_sizes": sizes}
        problem = attention_problem(function, arguments, grad, self.differentiated, sharp=self.scores != "plain")
        return WithLseLoss(**vars(problem), lse_gradient=4 * normal(queries[:3])) if self.lse_loss else problem

    def _shape_scores(self, q: Tensor, k: Tensor) -> tuple[Tensor, Tensor]:
        if self.scores == "rising":
            # From the first block to the last, a row's scores climb by up to 200. In some they are level or fall.
            q[..., -1] = (uniform(q.shape[:3]) * 8 - 2).round() * self.dim**0.5
            k[..., -1] = torch.linspace(-16, 16, len(self.sizes)).repeat_interleave(self.block)
        factor = {"x4": 4, "x16": 16}.get(self.scores, 1)
        return q * factor, k * factor

    def _select(self) -> tuple[str, dict[str, Tensor]]:
        mask = draw_mask((self.batch, self.heads, self.query_blocks, len(self.sizes)), self.density)
        if isinstance(self.selection, torch.dtype):
            indices, counts = shuffled_lists(mask, self.selection)
            return "block_sparse_attn_from_indices", {"q2k_idx": indices, "q2k_num": counts}
        function = "block_sparse_attn" + ("" if self.block == 64 else f"_{self.block}") + "_bshd" * self.bshd
        return function, {"block_map": mask if self.selection == "map" else mask[0] * 0.5}


@dataclass(frozen=True)
class Video(_Attention):
    """The whole operator, on inputs whose selection no rounding can change."""

    sizes: Sequence[int]
    q_sizes: Sequence[int] | None  # None calls the function that takes the keys' for them
    topk: int
    block_size: int | Sequence[int] | None = None
    gate: Literal["own", "float32", "none"] | float = "own"
    gate_gradient: bool = True

    def build(self, kernel: ModuleType) -> Problem:
        sizes, q_sizes = _int32(self.sizes), _int32(self.sizes if self.q_sizes is None else self.q_sizes)
        q, k, v, grad = (
            exactly_pooled(self.batch, self.heads, each, self.block, self.dim, _SPREAD)
            for each in (q_sizes, sizes, sizes, q_sizes)
        )
        arguments: dict[str, Any] = dict(zip(QKV, map(self._finish, (q, k, v)), strict=True))
        arguments |= {"variable_block_sizes": sizes, "q_variable_block_sizes": q_sizes, "topk": self.topk}
        if self.block_size:
            arguments["block_size"] = self.block_size
        differentiated, out_dtype = list(self.differentiated), torch.float32 if self.gate == "float32" else self.dtype
        if not isinstance(self.gate, str):
            arguments["compress_attn_weight"] = self.gate
        elif self.gate != "none":
            arguments["compress_attn_weight"] = self._finish(uniform(q.shape) * 2 - 0.5, out_dtype)
            differentiated += ["compress_attn_weight"] * (self.gate_gradient and bool(differentiated))
        function = "video_sparse_attn" + "_bshd" * self.bshd
        if self.q_sizes is None:
            function = "video_sparse_self_attn"
            del arguments["q_variable_block_sizes"]
        return attention_problem(function, arguments, self._finish(grad, out_dtype), differentiated)


@dataclass(frozen=True)
class Raster(_Attention):
    grid: Sequence[int]
    sparsity: float
    tile: Sequence[int] = (4, 4, 4)
    gate: Literal["own", "none"] | float = "own"

    def build(self, kernel: ModuleType) -> Problem:
        tiling = kernel.build_vsa_metadata(self.grid, self.tile, torch.get_default_device())
        sizes, block = tiling["variable_block_sizes"], math.prod(self.tile)
        slots = tiling["non_pad_index"][tiling["reverse_tile_partition_indices"]]
        q, k, v, grad = (
            self._finish(exactly_pooled(self.batch, self.heads, sizes, block, self.dim, _SPREAD)[:, :, slots])
            for _ in range(4)
        )
        arguments = {"q": q, "k": k, "v": v, "grid": self.grid, "sparsity": self.sparsity, "tile_size": self.tile}
        differentiated = list(self.differentiated)
        if not isinstance(self.gate, str):
            arguments["gate"] = self.gate
        elif self.gate == "own":
            arguments["gate"] = self._finish(uniform((self.batch, self.heads, len(slots), self.dim)) * 2 - 0.5)
            differentiated += ["gate"] * bool(differentiated)
        return attention_problem("video_attention" + "_bshd" * self.bshd, arguments, grad, differentiated)


@dataclass(frozen=True)
class Segment:
    """One of the packed sequences. Its blocks may cover more tokens than it has, or fewer."""

    queries: int
    keys: int
    q_sizes: Sequence[int]
    sizes: Sequence[int]


@dataclass(frozen=True)
class Packed:
    segments: Sequence[Segment]
    heads: int = 2
    dim: int = 128
    dtype: torch.dtype = torch.bfloat16
    block: int = 64
    strides: Strides = "contiguous"
    query_sizes: bool = True  # or only their number is used
    spare_tokens: int = 0  # of NaN, before the first sequence and after the last

    def build(self, kernel: ModuleType) -> Problem:
        queries, keys = [each.queries for each in self.segments], [each.keys for each in self.segments]
        masks = [draw_mask((1, self.heads, len(each.q_sizes), len(each.sizes)), 0.7) for each in self.segments]
        lists = [shuffled_lists(mask, torch.int32) for mask in masks]
        arguments = {
            "q": self._tokens(queries),
            "k": self._tokens(keys),
            "v": self._tokens(keys),
            "cu_seqlens_q": _int32(list(itertools.accumulate(queries, initial=self.spare_tokens))),
            "cu_seqlens_kv": _int32(list(itertools.accumulate(keys, initial=self.spare_tokens))),
            "q2k_idx_list": [indices for indices, _ in lists],
            "q2k_num_list": [counts for _, counts in lists],
            "variable_block_sizes_list": [_int32(each.sizes) for each in self.segments],
            "q_variable_block_sizes_list": [_int32(e.q_sizes) for e in self.segments] if self.query_sizes else None,
            "block_size": self.block,
        }
        return attention_problem("block_sparse_attn_varlen", arguments, self._tokens(queries), QKV)

    def _tokens(self, lengths: Sequence[int]) -> Tensor:
        spare = torch.full((self.spare_tokens, self.heads, self.dim), torch.nan)
        tokens = torch.cat([spare, normal((sum(lengths), self.heads, self.dim)), spare])
        return lay_out(tokens.to(self.dtype), self.strides)
