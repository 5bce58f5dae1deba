"""The steps between a dot product and a score."""

import triton
import triton.language as tl

from .._runtime import address
from .arguments import Inputs

LOG2E = tl.constexpr(1.4426950408889634)
# Transformers hides a token with its dtype's least value, which a change of base would take past float32's range.
_HIDING_BIAS = tl.constexpr(-(2.0**100))


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the closed form cancels, so a series takes over."""
    square = x * x
    series = 21844.0 / 6081075.0 * square - 1382.0 / 155925.0
    series = (((series * square + 62.0 / 2835.0) * square - 17.0 / 315.0) * square + 2.0 / 15.0) * square - 1.0 / 3.0
    return tl.where(square < 0.25, x + x * square * series, 1.0 - 2.0 / (tl.exp2(x * (2.0 * LOG2E)) + 1.0))


@triton.jit
def heat_of(inputs: Inputs, length: tl.tensor) -> tl.tensor:
    """The temperature's factor. Its formula passes 1 just where it starts to apply."""
    heat = 1.0
    if (inputs.temperature > 0.0) & (length > 2):
        heat = tl.maximum(tl.log2((length - 1).to(tl.float32)) * inputs.temperature, 1.0)
    return heat


@triton.jit
def read_factor(pointer: tl.tensor) -> tl.tensor:
    """Without a pointer it is the constant 1, whose products the compiler removes."""
    factor = 1.0
    if pointer is not None:
        factor = tl.load(pointer).to(tl.float32)
    return factor


@triton.jit
def scores_of(
    inputs: Inputs, products: tl.tensor, k_factor: tl.tensor, heat: tl.tensor, HAS_CAP: tl.constexpr
) -> tl.tensor:
    if HAS_CAP:
        return _tanh(products * (inputs.scale * k_factor / inputs.cap)) * (inputs.cap * heat)
    else:
        return products * (inputs.scale * k_factor * heat)


@triton.jit
def read_mask(inputs: Inputs, request: tl.tensor, token: tl.tensor, exists: tl.tensor, head: tl.tensor) -> tl.tensor:
    """`head` counts only if the mask differs between heads."""
    entries = address(inputs.mask, (request // inputs.queries, request % inputs.queries, token))
    if len(inputs.mask.strides) == 4:
        entries = entries + head.to(tl.int64) * inputs.mask.strides[3]
    return tl.load(entries, exists, 0)


@triton.jit
def apply_mask(scores: tl.tensor, entries: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    """`UNIT` is the factor by which the scores have changed base."""
    if entries.dtype.is_floating():
        bias = entries.to(tl.float32)
        return scores + tl.where(bias < _HIDING_BIAS, float("-inf"), bias) * UNIT
    else:
        return tl.where(entries != 0, scores, float("-inf"))


@triton.jit
def finite_shift(top: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating: until a key comes, the maximum would give -inf - -inf."""
    return tl.where(top == float("-inf"), 0.0, top)
