"""The coarse branch: dense attention between the blocks' means. Its matmuls are small, and left to cuBLAS."""

from typing import NamedTuple

import torch
from torch import Tensor

from .pooling_launch import block_mean
from .selection import Selection, top_selection


class Coarse(NamedTuple):
    """All are contiguous [batch, heads, blocks, ...], in the inputs' dtype."""

    q: Tensor
    k: Tensor
    v: Tensor
    weights: Tensor
    out: Tensor


def attend_coarsely(
    q: Tensor, k: Tensor, v: Tensor, sizes: Tensor, q_sizes: Tensor, topk: int, block: int
) -> tuple[Coarse, Selection]:
    q, k, v = block_mean(q, q_sizes, block), block_mean(k, sizes, block), block_mean(v, sizes, block)
    # Autocast reaches inside an op, and would change both the selection and the dtypes that the fake promises.
    with torch.autocast(q.device.type, enabled=False):
        # Rounded twice, as FastVideo's are. Scaling inside the matmul would select other blocks near ties.
        scores = (q @ k.mT).div_(q.shape[3] ** 0.5)
        weights = scores.softmax(-1)
        return Coarse(q, k, v, weights, weights @ v), top_selection(scores, topk)


def slot_gradients(coarse: Coarse, grad: Tensor, sizes: Tensor, q_sizes: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Given the gradient of `coarse.out`, the row that each block adds to its slots of dq, dk and dv."""
    q, k, v, weights, _ = coarse
    grad, root = grad.to(v.dtype), q.shape[3] ** 0.5
    sizes, q_sizes = sizes.float()[:, None], q_sizes.float()[:, None]
    with torch.autocast(q.device.type, enabled=False):
        # The scale joins the sizes, which saves a pass over the scores.
        scores = torch._softmax_backward_data(grad @ v.mT, weights, -1, v.dtype)
        dq, dk, dv = scores @ k, scores.mT @ q, weights.mT @ grad
    return dq.div_(q_sizes * root), dk.div_(sizes * root), dv.div_(sizes)
