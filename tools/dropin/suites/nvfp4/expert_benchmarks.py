"""The experts in `dropin bench`, beside torch's grouped product of weights that are already in bfloat16."""

from dataclasses import replace
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from ...problem import Problem
from ...workload import Call, Peer, Workload
from .experts import Experts

QWEN = Experts(1, 128, 8, 2048, 768)
MIXTURES = {
    **{f"moe-qwen30b-t{tokens}": replace(QWEN, tokens=tokens) for tokens in (1, 16, 256, 4096)},
    "moe-deepseek-tp8-t64": Experts(64, 256, 8, 7168, 256),
}


def _decoded(kernel: ModuleType, problem: Problem, name: str) -> Tensor:
    """[experts, depth, columns], with the gate's columns before up's."""
    codes, scales, alpha = (problem.arguments[f"{name}_{part}"] for part in ("codes", "scales", "alpha"))
    experts, columns, _ = codes.shape
    factors = alpha.repeat(1, columns // alpha.shape[1])
    values = kernel.e2m1_and_ufp8sf_scale_to_float(codes.flatten(0, 1), scales.flatten(0, 1), factors.flatten())
    return values.bfloat16().view(experts, -1, alpha.shape[1], values.shape[1]).transpose(1, 2).flatten(1, 2).mT


def _bind_grouped(kernel: ModuleType, functional: ModuleType, problem: Problem) -> Call:
    """For whole tiles of scales, a gate and SiLU."""
    x, ids, weights = (problem.arguments[name] for name in ("x", "topk_ids", "topk_weights"))
    up, down, mix = _decoded(kernel, problem, "up"), _decoded(kernel, problem, "down"), weights.to(x.dtype)[:, None]
    numbers = torch.arange(len(up), dtype=ids.dtype, device=x.device)

    def call() -> list[Tensor]:
        experts, routes = ids.flatten().sort()
        ends = torch.searchsorted(experts, numbers, out_int32=True, right=True)
        gates, ups = functional.grouped_mm(x[routes // ids.shape[1]], up, offs=ends).chunk(2, 1)
        results = functional.grouped_mm(functional.silu(gates) * ups, down, offs=ends)
        return [(mix @ torch.empty_like(results).index_copy_(0, routes, results).view(*ids.shape, -1))[:, 0]]

    return call


def mixture(kernel: ModuleType, case: Experts, **changes: Any) -> Workload:
    case = replace(case, **changes)
    problem, weights = case.build(kernel), 3 * case.hidden * case.inner
    size = problem.arguments["topk_ids"].unique().numel() * weights * 9 / 16 + 4 * case.tokens * case.hidden
    peers = [Peer("grouped_mm bf16", "torch.nn.functional", partial(_bind_grouped, kernel))]
    return Workload(problem, 2 * case.tokens * case.k * weights, size, peers)
