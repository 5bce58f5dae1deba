"""The two numbers that the gradients of variable-length attention need of each query and head."""

import torch
import triton
import triton.language as tl

from .._runtime import Operand, Options, Plan, Strided, address, next_power_of_2, unaligned, varying
from .calls import Call
from .sequences import LOG2E, STATISTICS_BLOCK, Tiling, count_heads, count_statistics, count_tiles, locate, spread


def statistics_shape(call: Call) -> tuple[int, int, int]:
    block = STATISTICS_BLOCK.value
    return call.q.shape[1], 2, count_tiles(call, call.q, block) * block


def plan_statistics(plan: Plan, call: Call, grad: Operand, lse_grad: Operand, out: Operand, lse: Operand) -> Operand:
    """[h_q, 2, whole tiles]: the base-2 `lse`, and delta, the dot product of `out` with its gradient, less `lse`'s.

    The loss's slope along a score is its weight times (dot(grad, value) - delta), and `lse`'s own slope is the weight.
    Padding and queries without keys have an `lse` of +inf, which makes all their weights zero.
    """
    statistics, value_dim = plan.empty(statistics_shape(call), torch.float32), int(out.shape[2])
    programs, tiling = spread(call, call.q, STATISTICS_BLOCK.value)
    plan.launch(
        fill_statistics,
        programs,
        Options(),
        tiling=tiling,
        grad=grad,
        lse_grad=Strided(unaligned(lse_grad), varying(lse_grad.stride())),
        out=out,
        lse=lse,
        statistics=statistics,
        DIM=value_dim,
        WIDTH=next_power_of_2(value_dim),
    )
    return statistics


@triton.jit
def fill_statistics(
    tiling: Tiling,
    grad: tl.tensor,
    lse_grad: Strided,
    out: tl.tensor,
    lse: tl.tensor,
    statistics: tl.tensor,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    place = locate(tiling, STATISTICS_BLOCK, False)
    positions, channels = place.first + tl.arange(0, STATISTICS_BLOCK), tl.arange(0, WIDTH)[None, :]
    head, tokens = place.head.to(tl.int64), (place.q_start + positions).to(tl.int64)
    offsets = (tokens[:, None] * count_heads(tiling) + head) * DIM + channels
    real = (positions >= 0)[:, None] & (channels < DIM)
    products = tl.load(grad + offsets, real, 0.0).to(tl.float32) * tl.load(out + offsets, real, 0.0).to(tl.float32)
    logs = tl.load(lse + head * tiling.total_q + tokens, positions >= 0, float("-inf"))
    deltas = tl.sum(products, 1) - tl.load(address(lse_grad, (tokens, head)), positions >= 0, 0.0)
    keyless = logs == float("-inf")
    statistics += 2 * head * count_statistics(tiling) + place.statistics + positions
    tl.store(statistics, tl.where(keyless, float("inf"), logs * LOG2E))
    tl.store(statistics + count_statistics(tiling), tl.where(keyless, 0.0, deltas))
