"""Descriptions of variable-length attention calls, from which inputs are drawn."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from types import ModuleType
from typing import Any, Literal

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import OUTPUT_GRADIENT, Problem
from .cases import Scores, Strides, shape_scores, with_strides

Packing = Literal["", "kvpacked", "qkvpacked"]

_TENSORS = {"": ("q", "k", "v"), "kvpacked": ("q", "kv"), "qkvpacked": ("qkv",)}


def varlen_problem(arguments: dict[str, Any], grad: Tensor | None, packing: Packing = "", fast: bool = True) -> Problem:
    """Under FlashMLA's tolerances. Given `grad`, the gradients are judged too."""
    names = _TENSORS[packing]
    dtype = arguments[names[0]].dtype
    tolerance = Tolerance(dtype, 1e-3, 8.01 / 128, 7e-6)
    lse = Tolerance(torch.float32, 1e-6, 2.01 / 65536, 1e-7, may_be_infinite=True)
    function = "_".join(filter(None, ("flash_attn_varlen", packing, "func")))
    problem = Problem(function, arguments, {"out": tolerance, "lse": lse}, precision=dtype, fast=fast)
    tensors = [arguments[name] for name in names]
    sizes = [size for x in tensors for size in (x.storage_offset(), *x.stride()[:2], x.shape[2])]
    is_aligned = all(size % 8 == 0 for size in (*sizes, arguments.get("head_dim_qk", 0)))
    has_tcgen05 = tensors[0].is_cuda and torch.cuda.get_device_capability()[0] in (10, 11)
    problem.on_ampere = [{"ampere"}] if is_aligned and not has_tcgen05 else [{"ampere"}, {"portable"}]
    if grad is not None:
        for name in names:
            # FlashMLA has no gradients for grouped heads. A KV head's are sums of several that its bound is for.
            group = arguments[names[0]].shape[1] // arguments[name].shape[1]
            problem.outputs[f"d{name}"] = replace(tolerance, absolute=tolerance.absolute * math.sqrt(group))
        arguments[OUTPUT_GRADIENT], problem.differentiated = grad, names
    return problem


def offsets(lengths: Sequence[int], start: int = 0) -> Tensor:
    return torch.tensor(list(accumulate(lengths, initial=start)), dtype=torch.int32)


@dataclass(frozen=True)
class Varlen:
    """Each draw puts the sequences in another order."""

    lengths: Sequence[tuple[int, int]]  # each sequence's queries and keys
    heads: int = 1
    kv_heads: int = 1
    dims: tuple[int, int] = (128, 128)
    causal: bool = True
    packing: Packing = ""
    scale: float | None = None
    scores: Scores = "plain"
    strides: Strides = "contiguous"
    dtype: torch.dtype = torch.bfloat16
    margin: int = 0  # tokens of NaN before the first sequence, and after the last
    gradients: bool = True
    lse_gradient: bool = False  # whether the loss depends on `lse` too

    def build(self, kernel: ModuleType) -> Problem:
        lengths = [self.lengths[n] for n in torch.randperm(len(self.lengths)).tolist()]
        q_lengths, kv_lengths = ([pair[side] for pair in lengths] for side in (0, 1))
        key_dim = self.dims[0]
        q, grad = (self._draw(q_lengths, self.heads, dim) for dim in self.dims)
        k, v = (self._draw(kv_lengths, self.kv_heads, dim) for dim in self.dims)
        shape_scores(q, self.scores, self.scale or key_dim**-0.5)
        if self.scores == "rising":
            # Tiles of keys are taken from the last to the first.
            k[..., -1] = torch.linspace(0.35, 0.05, len(k))[:, None]

        packed = {"": [[q], [k], [v]], "kvpacked": [[q], [k, v]], "qkvpacked": [[q, k, v]]}[self.packing]
        tensors = (with_strides(torch.cat(parts, dim=2), self.strides) for parts in packed)
        arguments: dict[str, Any] = dict(zip(_TENSORS[self.packing], tensors, strict=True))
        sides = {"": q_lengths} if self.packing == "qkvpacked" else {"_qo": q_lengths, "_kv": kv_lengths}
        for side, each in sides.items():
            arguments |= {f"cu_seqlens{side}": offsets(each, self.margin), f"max_seqlen{side}": max(each, default=0)}
        if self.packing:
            arguments["head_dim_qk"] = key_dim
        arguments |= {"softmax_scale": self.scale, "causal": self.causal}
        fast = len(k) > 0
        problem = varlen_problem(
            arguments, with_strides(grad, self.strides) if self.gradients else None, self.packing, fast
        )
        if self.lse_gradient:
            problem.second_gradient = with_strides(self._draw(q_lengths, self.heads, 1).float(), self.strides)[..., 0]
        return problem

    def _draw(self, lengths: Sequence[int], heads: int, dim: int) -> Tensor:
        x = torch.randn(sum(lengths), heads, dim, dtype=self.dtype).div_(10)
        return torch.nn.functional.pad(x, (0, 0, 0, 0, self.margin, self.margin), value=math.nan)
