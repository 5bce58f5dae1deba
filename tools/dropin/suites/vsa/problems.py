"""What each kind of call returns, and how close to the reference it must be."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ...parity import Tolerance
from ...problem import OUTPUT_GRADIENT, Problem

# Relative L2 distances. FastVideo's tests allow 2e-2 for outputs and 5e-2 for gradients.
_OUTPUT_DISTANCE = 5e-3
_GRADIENT_DISTANCE = 1e-2
# With scores in the hundreds a softmax has one term, whose gradient is the difference of two nearly equal products.
_SHARP_GRADIENT_DISTANCE = 3e-2


@dataclass
class WithLseLoss(Problem):
    """Its loss also depends on the second result."""

    lse_gradient: Tensor | None = None

    def call_function(self, function: Callable[..., Any], **overrides: Any) -> list[Tensor]:
        def attend(**arguments: Any) -> tuple[Tensor, Tensor]:
            out, lse = function(**arguments)
            return _AlsoDifferentiating.apply(out, lse, self.lse_gradient), lse

        return super().call_function(attend, **overrides)


class _AlsoDifferentiating(torch.autograd.Function):
    """Passes `out` on, and gives `lse` a fixed gradient whenever that gets one."""

    @staticmethod
    def forward(ctx: Any, out: Tensor, lse: Tensor, lse_gradient: Tensor) -> Tensor:
        ctx.lse_gradient = lse_gradient.to(lse.dtype)
        return out.view_as(out)

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, Tensor, None]:
        return grads[0], ctx.lse_gradient, None


def _within(distance: float, dtype: torch.dtype) -> Tolerance:
    return Tolerance(dtype, absolute=math.inf, relative=0.0, cosine=distance**2 / 2)


def _lse_tolerance(sharp: bool) -> Tolerance:
    """FastVideo's tests allow 5e-3, or one part in a thousand."""
    return Tolerance(torch.float32, 2e-3 if sharp else 5e-5, 1 / 65536, 1e-10, may_be_infinite=True)


def pooling_problem(x: Tensor, sizes: Tensor, block: int, grad: Tensor | None = None) -> Problem:
    tolerance = Tolerance(x.dtype, absolute=1e-2, relative=1e-2, cosine=1e-5, may_be_infinite=True)
    arguments = {"x": x, "variable_block_sizes": sizes, "block_elements": block}
    problem = Problem("fused_block_mean", arguments, {"means": tolerance}, x.dtype, pathless=True)
    if grad is not None:
        arguments[OUTPUT_GRADIENT], problem.outputs["dx"], problem.differentiated = grad, tolerance, ("x",)
    return problem


def topk_problem(scores: Tensor, topk: int) -> Problem:
    arguments = {"scores": scores, "topk": topk}
    return Problem(
        "fused_topk_mask", arguments, {"mask": None},
        row_arguments=("scores",), row_dimension=1, sampled_rows=2, pathless=True,
    )  # fmt: skip


def attention_problem(
    function: str, arguments: dict[str, Any], grad: Tensor, differentiated: Sequence[str], sharp: bool = False
) -> Problem:
    """A call of any attention function. `grad` has the output's dtype, and is unused if nothing is differentiated."""
    q = arguments["q"]
    outputs: dict[str, Tolerance | None] = {"out": _within(_OUTPUT_DISTANCE, grad.dtype)}
    problem = Problem(function, arguments, outputs, q.dtype)
    if function.startswith("video"):
        problem.reference_arguments = {"selection_precision": q.dtype}
    elif not function.endswith("varlen"):
        outputs["lse"] = _lse_tolerance(sharp)
    if differentiated:
        distance = _SHARP_GRADIENT_DISTANCE if sharp else _GRADIENT_DISTANCE
        outputs |= {f"d{name}": _within(distance, arguments[name].dtype) for name in differentiated}
        arguments[OUTPUT_GRADIENT], problem.differentiated = grad, differentiated
    return problem
