"""The two numbers that the gradients of variable-length attention need of each query and head."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .sequences import GRID_ARGUMENTS, LOG2E, STATISTICS_BLOCK, Call, Grid, count_heads, count_statistics, locate


def make_statistics(call: Call, grad: Tensor, out: Tensor, lse: Tensor) -> Tensor:
    """[h_q, 2, whole tiles]: the base-2 `lse`, and delta, the dot product of `out` with its gradient.

    Padding and queries without keys have an `lse` of +inf, which makes all their weights zero.
    """
    block, (_tokens, heads, value_dim) = STATISTICS_BLOCK.value, out.shape
    statistics = lse.new_empty((heads, 2, call.count_tiles(out, block) * block), dtype=torch.float32)
    grid, arguments = call.spread(out, block)
    fill_statistics[grid](
        *arguments, grad, out, lse, statistics, value_dim, triton.next_power_of_2(value_dim), enable_fp_fusion=True
    )
    return statistics


@triton.jit(do_not_specialize=GRID_ARGUMENTS)
def fill_statistics(
    q_offsets: tl.tensor, k_offsets: tl.tensor, batch: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    causal: tl.tensor, together: tl.tensor, group: tl.tensor,
    grad: tl.tensor, out: tl.tensor, lse: tl.tensor, statistics: tl.tensor, DIM: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    grid = Grid(q_offsets, k_offsets, batch, total_q, total_k, causal, together, group)
    place = locate(grid, STATISTICS_BLOCK, False)
    positions, channels = place.first + tl.arange(0, STATISTICS_BLOCK), tl.arange(0, WIDTH)[None, :]
    head, tokens = place.head.to(tl.int64), (place.q_start + positions).to(tl.int64)
    offsets = (tokens[:, None] * count_heads(grid) + head) * DIM + channels
    real = (positions >= 0)[:, None] & (channels < DIM)
    products = tl.load(grad + offsets, real, 0.0).to(tl.float32) * tl.load(out + offsets, real, 0.0).to(tl.float32)
    logs = tl.load(lse + head * total_q + tokens, positions >= 0, float("-inf"))
    keyless = logs == float("-inf")
    statistics += 2 * head * count_statistics(grid) + place.statistics + positions
    tl.store(statistics, tl.where(keyless, float("inf"), logs * LOG2E))
    tl.store(statistics + count_statistics(grid), tl.where(keyless, 0.0, tl.sum(products, 1)))
