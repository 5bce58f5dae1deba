"""A tensor with its strides, as a kernel's argument."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .operand import Operand


class Strided(NamedTuple):
    data: Any
    strides: Any  # in elements, one for each leading dimension

    @classmethod
    def of(cls, x: Operand | None) -> Any:
        """With every stride. None stays None."""
        return None if x is None else cls(x, x.strides)

    @classmethod
    def of_rows(cls, x: Operand) -> "Strided":
        """Without the last stride, which must be 1."""
        # A dimension of one may have any stride, which would only hide the others' alignment from the compiler.
        steps = zip(x.shape[:-1], x.strides, strict=False)
        return cls(x, tuple(stride if stride % 16 == 0 or size > 1 else 0 for size, stride in steps))


@triton.jit
def address(x: Strided, indices: tl.tuple) -> tl.tensor:
    """Pointers, with 64-bit offsets. The indices broadcast, and those left out are 0. Gluon may call it too."""
    pointers = x.data
    for axis in tl.static_range(len(indices)):
        pointers = pointers + indices[axis].to(tl.int64) * x.strides[axis]
    return pointers
