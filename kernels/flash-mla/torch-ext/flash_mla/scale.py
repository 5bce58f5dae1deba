"""The softmax's scale, as every attention takes it."""

from typing import Any

from ._runtime import Scalar, check_number

_LARGEST = 2.0**127  # the kernels multiply it by log2(e), in float32


def checked_scale(name: str, scale: Any) -> Any:
    check_number(name, scale)
    if not -_LARGEST <= scale <= _LARGEST:
        raise ValueError(f"{name} must be at most 2**127 in magnitude, got {scale}")
    return scale if isinstance(scale, Scalar) else float(scale)
