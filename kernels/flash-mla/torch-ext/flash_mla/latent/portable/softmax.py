"""A softmax that takes its keys a tile at a time, and the merging of several such.

Its state is `weighted` [lines, channels], the values summed with weights exp(score - `maximum`), and the `total` of
those weights. A "line" is one head of one token, numbered as in the contiguous outputs.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Outputs(NamedTuple):
    out: Any
    lse: Any
    max_logits: Any = None
    log_unit: Any = None  # multiplies both statistics, if they are not to be natural logarithms
    heads: Any = None  # with `token_stride`, if `out` has gaps between its tokens
    token_stride: Any = None


class Partials(NamedTuple):
    """The states of softmaxes that are yet to be merged."""

    sums: Any  # [partials, 512]
    stats: Any  # [partials, 2]: the maximum and the total


@triton.jit
def _finite_shift(maximum: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating: until a valid key comes, the maximum would give -inf - -inf."""
    return tl.where(maximum == float("-inf"), 0.0, maximum)


@triton.jit
def begin(LINES: tl.constexpr) -> tuple[tl.tensor, ...]:
    maximum, total = tl.full((LINES,), float("-inf"), tl.float32), tl.zeros((LINES,), tl.float32)
    return tl.zeros((LINES, 512), tl.float32), maximum, total


@triton.jit
def weigh(
    maximum: tl.tensor, total: tl.tensor, products: tl.tensor, scale: tl.tensor, visible: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """A tile's weights, the factor by which earlier ones decay, and the new maximum and total."""
    # Masking after scaling keeps a zero or negative scale from reviving an invalid key.
    scores = tl.where(visible, products * scale, float("-inf"))
    new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
    shift = _finite_shift(new_maximum)
    decay = tl.exp(maximum - shift)
    weights = tl.exp(scores - shift[:, None])
    return weights, decay, new_maximum, total * decay + tl.sum(weights, axis=1)


@triton.jit
def absorb(
    state: tl.tuple, products: tl.tensor, scale: tl.tensor, visible: tl.tensor, values: tl.tensor
) -> tuple[tl.tensor, ...]:
    weighted, maximum, total = state
    weights, decay, maximum, total = weigh(maximum, total, products, scale, visible)
    return tl.dot(weights.to(values.dtype), values, weighted * decay[:, None]), maximum, total


@triton.jit
def _in_unit(outputs: Outputs, logarithms: tl.tensor) -> tl.tensor:
    if outputs.log_unit is not None:
        logarithms *= outputs.log_unit
    return logarithms


@triton.jit
def store_results(outputs: Outputs, sinks: tl.tensor, lines: tl.tensor, live: tl.tensor, state: tl.tuple) -> None:
    weighted, maximum, total = state
    keyless = total == 0.0
    total = tl.where(keyless, 1.0, total)
    factor = 1.0 / (total + tl.exp(sinks - _finite_shift(maximum)))
    values = (weighted * factor[:, None]).to(outputs.out.dtype.element_ty)
    starts = lines[:, None] * 512
    if outputs.token_stride is not None:
        starts = (lines // outputs.heads * outputs.token_stride + lines % outputs.heads * 512)[:, None]
    tl.store(outputs.out + starts + tl.arange(0, 512)[None, :], values, live[:, None])
    tl.store(outputs.lse + lines, _in_unit(outputs, tl.where(keyless, float("inf"), maximum + tl.log(total))), live)
    if outputs.max_logits is not None:
        tl.store(outputs.max_logits + lines, _in_unit(outputs, maximum), live)


@triton.jit
def store_partial(partials: Partials, places: tl.tensor, live: tl.tensor, state: tl.tuple) -> None:
    weighted, maximum, total = state
    tl.store(partials.sums + places[:, None] * 512 + tl.arange(0, 512)[None, :], weighted, live[:, None])
    tl.store(partials.stats + places * 2, maximum, live)
    tl.store(partials.stats + places * 2 + 1, total, live)


@triton.jit
def merge(
    partials: Partials, firsts: tl.tensor, count: tl.tensor, live: tl.tensor, BLOCK_SPLITS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Merge each line's `count` consecutive partial results, in a fixed order."""
    channels = tl.arange(0, 512)[None, None, :]
    weighted, maximum, total = begin(firsts.shape[0])
    for first in range(0, count, BLOCK_SPLITS):
        split_ids = first + tl.arange(0, BLOCK_SPLITS)[None, :]
        parts, present = firsts[:, None] + split_ids, live[:, None] & (split_ids < count)
        maxima = tl.load(partials.stats + parts * 2, present, float("-inf"))
        totals = tl.load(partials.stats + parts * 2 + 1, present, 0.0)
        sums = tl.load(partials.sums + parts[:, :, None] * 512 + channels, present[:, :, None], 0.0)
        new_maximum = tl.maximum(maximum, tl.max(maxima, axis=1))
        shift = _finite_shift(new_maximum)
        decay, weights = tl.exp(maximum - shift), tl.exp(maxima - shift[:, None])
        total = total * decay + tl.sum(totals * weights, axis=1)
        weighted = weighted * decay[:, None] + tl.sum(sums * weights[:, :, None], axis=1)
        maximum = new_maximum
    return weighted, maximum, total
