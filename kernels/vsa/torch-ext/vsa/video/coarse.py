"""The coarse branch: dense attention between the blocks' means. Its matmuls are left to cuBLAS, as FastVideo's are.

Every step of torch's writes into `out`. That also keeps autocast away, which would change the selection and the dtypes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import AnyTensor, Operand, Plan
from ..pooling.op import average
from ..selection.op import select_top
from ..sparse.steps import Inputs


class Coarse(NamedTuple):
    """All are contiguous [batch * heads, blocks, ...], in the inputs' dtype."""

    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    weights: AnyTensor
    out: AnyTensor


def attend_coarsely(plan: Plan, inputs: Inputs, q_sizes: Operand, coarse: Coarse) -> None:
    """Fill `coarse`, and the inputs' selection."""
    for x, sizes, means in zip(inputs[:3], (q_sizes, inputs.sizes, inputs.sizes), coarse, strict=False):
        average(plan, x, sizes, inputs.block, means)
    scores, indices = coarse.weights, inputs.selection.indices
    plan.call(_score, coarse.q, coarse.k, coarse.q.shape[2] ** 0.5, scores)
    select_top(plan, scores.view(*indices.shape[:2], *scores.shape[1:]), indices)
    plan.call(torch._softmax, scores, 2, False, out=coarse.weights)
    plan.call(torch.bmm, coarse.weights, coarse.v, out=coarse.out)


def _score(q: Tensor, k: Tensor, root: float, scores: Tensor) -> None:
    """Rounded twice, as FastVideo's are. Scaling inside the matmul would select other blocks near ties."""
    torch.bmm(q, k.mT, out=scores).div_(root)
