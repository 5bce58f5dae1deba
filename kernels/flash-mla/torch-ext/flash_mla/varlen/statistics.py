"""The two numbers that the gradients of variable-length attention need of each query and head."""

import torch
import triton
import triton.language as tl

from .._runtime import Operand, Options, Plan, Strided, address, cdiv, next_power_of_2, unaligned, varying
from .calls import Backward
from .pieces import Rows, are_real
from .sequences import LOG2E

_ELEMENTS_A_PROGRAM = 4096
COUNTERS = tl.constexpr(4)


def plan_statistics(plan: Plan, work: Backward, counters: Operand | None = None) -> Operand:
    """[h_q, 2, total_q]: the base-2 `lse`, and delta, the dot product of `out` with its gradient, less `lse`'s.

    The loss's slope along a score is its weight times (dot(grad, value) - delta), and `lse`'s own slope is the weight.
    Queries without keys have an `lse` of +inf, which makes all their weights zero. To save a launch, this one also
    zeroes the `counters`, if there are any.
    """
    tokens, heads, value_dim = work.out.shape
    statistics, width = plan.empty((heads, 2, tokens), torch.float32), max(next_power_of_2(int(value_dim)), 16)
    rows = _ELEMENTS_A_PROGRAM // width
    plan.launch(
        fill_statistics,
        (cdiv(tokens, rows) * heads,),
        Options(),
        grad=work.grad,
        lse_grad=Strided(unaligned(work.lse_grad), varying(work.lse_grad.stride())),
        out=work.out,
        lse=work.lse,
        statistics=statistics,
        counters=counters,
        total=tokens,
        heads=heads,
        DIM=value_dim,
        ROWS=rows,
        WIDTH=width,
    )
    return statistics


@triton.jit(do_not_specialize=["total", "heads"])
def fill_statistics(
    grad: tl.tensor,
    lse_grad: Strided,
    out: tl.tensor,
    lse: tl.tensor,
    statistics: tl.tensor,
    counters: tl.tensor,
    total: tl.tensor,
    heads: tl.tensor,
    DIM: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    if counters is not None:
        tl.store(counters + tl.arange(0, COUNTERS), 0, tl.program_id(0) == 0)
    head = (tl.program_id(0) % heads).to(tl.int64)
    tokens, channels = (
        (tl.program_id(0) // heads).to(tl.int64) * ROWS + tl.arange(0, ROWS),
        tl.arange(0, WIDTH)[None, :],
    )
    offsets, is_token = (tokens[:, None] * heads + head) * DIM + channels, tokens < total
    real = is_token[:, None] & (channels < DIM)
    products = tl.load(grad + offsets, real, 0.0).to(tl.float32) * tl.load(out + offsets, real, 0.0).to(tl.float32)
    logs = tl.load(lse + head * total + tokens, is_token)
    deltas = tl.sum(products, 1) - tl.load(address(lse_grad, (tokens, head)), is_token)
    keyless = logs == float("-inf")
    statistics += 2 * head * total + tokens
    tl.store(statistics, tl.where(keyless, float("inf"), logs * LOG2E), is_token)
    tl.store(statistics + total, tl.where(keyless, 0.0, deltas), is_token)


@triton.jit
def load_statistics(statistics: tl.tensor, total: tl.tensor, rows: Rows) -> tuple[tl.tensor, tl.tensor]:
    logs = statistics + 2 * rows.heads.to(tl.int64) * total + (rows.start + rows.first) + rows.offsets
    return tl.load(logs, are_real(rows), float("inf")), tl.load(logs + total, are_real(rows), 0.0)
