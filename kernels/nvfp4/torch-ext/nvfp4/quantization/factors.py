"""Global scales and alphas, as a kernel's argument."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import AnyTensor, is_tensor, varying


class Factors(NamedTuple):
    """In memory, one for each index or one for all; or else a number; or else 1."""

    data: Any
    stride: Any
    number: Any

    @classmethod
    def of(cls, factors: AnyTensor) -> "Factors":
        if is_tensor(factors):
            return cls(factors, varying(0 if factors.numel() == 1 else factors.stride(0)), None)
        return cls(None, None, factors)


@triton.jit
def load_factors(factors: Factors, index: tl.tensor, count: tl.tensor, BEYOND: tl.constexpr) -> tl.tensor:
    """Float32 that broadcasts against `index`. BEYOND stands for those that memory does not hold."""
    if factors.data is not None:
        return tl.load(factors.data + index * factors.stride, index < count, BEYOND)
    elif factors.number is not None:
        return tl.cast(factors.number, tl.float32)
    else:
        return tl.cast(1.0, tl.float32)
