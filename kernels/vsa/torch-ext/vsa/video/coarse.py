"""The coarse branch: dense attention between the blocks' means. Its matmuls are small, and left to cuBLAS.

Every step of torch's writes into `out`. That also keeps autocast away, which would change the selection and the dtypes.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .._runtime import AnyTensor, Operand, Plan
from ..pooling.op import average, divide_by_sizes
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


def slot_gradients(
    plan: Plan, coarse: Coarse, grad: Operand, sizes: Sequence[Operand], scratch: Operand, results: Sequence[Operand]
) -> None:
    """Given the gradient of `coarse.out`, fill the rows that each block adds to its slots of dq, dk and dv.

    `sizes` has those of q, k and v, and `scratch` is like the weights.
    """
    plan.call(_differentiate, *coarse[:4], grad, scratch, *results)
    # The scale joins the sizes, which saves a pass over the scores.
    root = coarse.q.shape[2] ** 0.5
    for rows, own_sizes, factor in zip(results, sizes, (root, root, 1.0), strict=True):
        divide_by_sizes(plan, rows, own_sizes, factor)


def _differentiate(*tensors: Tensor) -> None:
    """One step of the plan, which then makes each of these views once."""
    q, k, v, weights, grad, scores, dq, dk, dv = tensors
    torch.bmm(grad, v.mT, out=scores)
    torch._softmax_backward_data(scores, weights, 2, v.dtype, grad_input=scores)
    torch.bmm(scores, k, out=dq)
    torch.bmm(scores.mT, q, out=dk)
    torch.bmm(weights.mT, grad, out=dv)
