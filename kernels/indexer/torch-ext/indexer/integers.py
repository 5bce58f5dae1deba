"""Counts as plans and kernels take them."""

from numbers import Integral
from typing import Any


def as_int(value: Any) -> Any:
    """Servers compute their lengths in NumPy, whose integers Triton refuses. Anything else is left for the checks."""
    # The first two tests spare nearly every call the slow third.
    return value if type(value) is int or value is None or not isinstance(value, Integral) else int(value)
