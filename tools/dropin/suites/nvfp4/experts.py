"""Calls of `experts_fp4`."""

import math
from dataclasses import dataclass, replace
from types import ModuleType

import torch
from torch import Tensor

from ...problem import OUTPUT_GRADIENT, Problem
from .cases import MOST_SCRATCH_BYTES, product_tolerance
from .inputs import random_codes, random_scales, tile_scales

_USUAL_WEIGHT = 3.7  # the root mean square of a random code times a usual scale


def _projection(experts: int, rows: int, depth: int, alphas: int) -> tuple[Tensor, Tensor, Tensor]:
    """Codes, scales and alphas. The alphas differ up to tenfold, and keep the results near their inputs' size."""
    codes = random_codes(experts * rows, depth).view(experts, rows, depth // 2)
    scales = torch.stack([tile_scales(random_scales(rows, depth)) for _ in range(experts)])
    return codes, scales, 10 ** (torch.rand(experts, alphas) - 0.5) / (_USUAL_WEIGHT * math.sqrt(depth))


@dataclass(frozen=True)
class Experts:
    """`routing` is one of these:

    uniform  distinct experts for each token
    skewed   likewise, with the nth as likely as 1 / n
    one      the same expert for every route
    wild     any ids, repeated or of no expert. The latter have NaN as their weights
    """

    tokens: int
    experts: int
    k: int
    hidden: int
    inner: int
    routing: str = "uniform"
    dtype: torch.dtype = torch.bfloat16
    activation: str = "silu"
    is_gated: bool = True
    limit: float | None = None
    # Of a shard, which then has as many experts after it as before.
    first_expert: int = 0
    # Whether the ids are int64 and the weights have x's dtype, as in Transformers.
    wide_ids: bool = False
    differentiated: bool = False

    def _routes(self) -> tuple[Tensor, Tensor]:
        shape, total = (self.tokens, self.k), self.experts + 2 * self.first_expert
        weights, dtype = torch.randn(shape).softmax(1), torch.int64 if self.wide_ids else torch.int32
        if self.routing == "one":
            ids = torch.full(shape, total // 2)
        elif self.routing == "wild":
            strays = torch.tensor([-1, total, torch.iinfo(dtype).min, torch.iinfo(dtype).max])
            is_stray = torch.rand(shape) < 0.3
            ids = torch.randint(total, shape).where(~is_stray, strays[torch.randint(4, shape)])
            weights = weights.masked_fill(is_stray, torch.nan)
        else:
            odds = torch.arange(1, total + 1) ** (-1.0 if self.routing == "skewed" else 0.0)
            ids = (torch.rand(self.tokens, total).log() / odds).topk(self.k).indices
        return ids.to(dtype), weights.to(self.dtype) if self.wide_ids else weights

    def build(self, kernel: ModuleType) -> Problem:
        ids, weights = self._routes()
        alphas = 2 if self.is_gated else 1
        arguments = {"x": torch.randn(self.tokens, self.hidden, dtype=self.dtype), "topk_ids": ids}
        arguments["topk_weights"] = weights
        sizes = {"up": (alphas * self.inner, self.hidden, alphas), "down": (self.hidden, self.inner, 1)}
        for name, size in sizes.items():
            names = f"{name}_codes", f"{name}_scales", f"{name}_alpha"
            arguments |= zip(names, _projection(self.experts, *size), strict=True)
        options = {"activation": self.activation, "limit": self.limit, "first_expert": self.first_expert}
        options["total_experts"] = self.experts + 2 * self.first_expert if self.first_expert else None
        problem = Problem(
            "experts_fp4",
            arguments | options,
            {"out": product_tolerance(self.dtype, roundings=2)},
            self.dtype,
            row_arguments=["x", "topk_ids", "topk_weights"],
            on_ampere=[{"ampere"}],
            most_scratch_bytes=MOST_SCRATCH_BYTES,
        )
        if not self.differentiated:
            return problem
        problem.arguments[OUTPUT_GRADIENT] = torch.randn(self.tokens, self.hidden, dtype=self.dtype)
        problem.outputs |= {"dx": product_tolerance(self.dtype), "dweights": product_tolerance(weights.dtype)}
        return replace(problem, differentiated=["x", "topk_weights"], row_arguments=())
