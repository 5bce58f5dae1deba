"""A softmax that takes its keys a step at a time, for the kernels of `places`. Gluon calls these functions too.

A positive scale can wait until the maxima are taken, and then shares a multiplication with LOG2E. Any other must be
applied early, before keys are hidden.
"""

import triton
import triton.language as tl

from .pieces import Rows, are_real
from .places import Tiling, count_heads
from .sequences import LOG2E


@triton.jit
def split_scale(scale: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Its early factor and its late one."""
    return tl.where(scale > 0, 1.0, scale), tl.where(scale > 0, scale, 1.0)


@triton.jit
def weigh(
    scores: tl.tensor, late_scale: tl.tensor, earlier: tl.tensor, total: tl.tensor, weighted: tl.tuple
) -> tl.tuple:
    """A step's weights, the new maximum and total, and the sums so far in the new maximum's terms."""
    maximum = tl.maximum(earlier, tl.max(scores, 1))
    shift = tl.where(maximum == float("-inf"), 0.0, maximum)
    decay = tl.exp2((earlier - shift) * (late_scale * LOG2E))
    weights, decayed = tl.exp2((scores - shift[:, None]) * (late_scale * LOG2E)), ()
    for i in tl.static_range(len(weighted)):
        decayed += (weighted[i] * decay[:, None],)  # type: ignore[assignment]
    return weights, maximum, total * decay + tl.sum(weights, 1), decayed


@triton.jit
def finish(lse: tl.tensor, tiling: Tiling, rows: Rows, maximum: tl.tensor, total: tl.tensor) -> tl.tensor:
    """Given the scaled maximum, store this part's `lse` and return the factor of its sums."""
    total = tl.where(total == 0.0, 1.0, total)
    lse += (tl.program_id(2) * count_heads(tiling) + rows.heads).to(tl.int64) * tiling.sequences.total_q
    tl.store(lse + (rows.start + rows.first) + rows.offsets, maximum + tl.log(total), are_real(rows))
    return 1.0 / total[:, None]
