"""The three numbers of each line that `rounds.weigh_pairs` needs, and the terms of the sink's gradient."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, Options, Plan, cdiv
from ..programs import rows_per_program
from .rounds import LOG2E


class Lines(NamedTuple):
    """A *line* is one head of one token. All are contiguous."""

    grad: Any  # of `out`
    out: Any
    lse: Any
    lse_grad: Any
    sink: Any
    has_sink: Any
    sink_terms: Any  # to be filled


@triton.jit
def coefficients_of(
    given: Lines, lines: tl.tensor, heads: tl.tensor, live: tl.tensor, deltas: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The base-2 lse, the gate and the offset, from dot(grad, out). Also store the sink's terms. Gluon may call it."""
    logs = tl.load(given.lse + lines, live, 0.0)
    keyless = logs == float("inf")
    excess = tl.where(keyless, 0.0, logs) - tl.load(given.sink + heads, live & (given.has_sink != 0), float("-inf"))
    gates = tl.sigmoid(excess)
    offsets = tl.load(given.lse_grad + lines, live, 0.0) - gates * deltas
    tl.store(given.sink_terms + lines, tl.where(keyless, 0.0, -tl.sigmoid(-excess) * deltas), live)
    return logs * LOG2E, gates, tl.where(keyless, 0.0, offsets)


@triton.jit(do_not_specialize=["line_count", "heads"])
def fill_coefficients(
    given: Lines, line_count: tl.tensor, heads: tl.tensor, coefficients: tl.tensor, BLOCK_LINES: tl.constexpr
) -> None:
    lines = tl.program_id(0).to(tl.int64) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    live = lines < line_count
    elements = lines[:, None] * 512 + tl.arange(0, 512)[None, :]
    grads, outs = tl.load(given.grad + elements, live[:, None], 0.0), tl.load(given.out + elements, live[:, None], 0.0)
    each = coefficients_of(given, lines, lines % heads, live, tl.sum(grads.to(tl.float32) * outs.to(tl.float32), 1))
    for i in tl.static_range(3):
        tl.store(coefficients + 3 * lines + i, each[i], live)


@triton.jit
def read_coefficients(coefficients: tl.tensor, lines: tl.tensor, live: tl.tensor) -> tuple[tl.tensor, ...]:
    each = coefficients + 3 * lines
    return tl.load(each, live, 0.0), tl.load(each + 1, live, 0.0), tl.load(each + 2, live, 0.0)


def plan_coefficients(plan: Plan, given: Lines) -> Operand:
    terms, lines = given.sink_terms, rows_per_program(4, plan.device)
    coefficients = terms.new_empty((*terms.shape, 3))
    plan.launch(
        fill_coefficients,
        (cdiv(terms.numel(), lines),),
        Options(),
        given=given,
        line_count=terms.numel(),
        heads=terms.shape[1],
        coefficients=coefficients,
        BLOCK_LINES=lines,
    )
    return coefficients
