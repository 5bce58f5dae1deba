"""The steps between a dot product and a score."""

import triton
import triton.language as tl

from .arguments import Inputs

LOG2E = tl.constexpr(1.4426950408889634)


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
def finite_shift(top: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating: until a key comes, the maximum would give -inf - -inf."""
    return tl.where(top == float("-inf"), 0.0, top)
