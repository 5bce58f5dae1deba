"""Reaching the rows of [batch, heads, rows, columns] tensors."""

import math
from typing import Any, NamedTuple

import triton
import triton.language as tl

from ._runtime import AnyTensor, Operand, Strided, address


class Rows(NamedTuple):
    """A tensor whose last stride is 1, for a kernel that knows its last size as DIM.

    Triton notices only strides that are multiples of 16. So these are doubled as often as makes DIM one, and the
    kernel halves them again.
    """

    data: Any
    scaled_strides: Any

    @classmethod
    def of(cls, x: Operand) -> "Rows":
        return cls(x, tuple(stride << _doublings.fn(x.shape[-1]) for stride in Strided.of_rows(x).strides))


@triton.constexpr_function
def _doublings(dim: int) -> int:
    return (16 // math.gcd(dim, 16)).bit_length() - 1


@triton.jit
def stride_of(x: Rows, AXIS: tl.constexpr, DIM: tl.constexpr) -> tl.tensor:
    return x.scaled_strides[AXIS] >> _doublings(DIM)


@triton.jit
def row_at(x: Rows, indices: tl.tuple, DIM: tl.constexpr) -> tl.tensor:
    strides = ()
    for axis in tl.static_range(len(indices)):
        strides += (stride_of(x, axis, DIM),)  # type: ignore[assignment]
    return address(Strided(x.data, strides), indices)


def as_bhsd(x: AnyTensor, bshd: bool) -> AnyTensor:
    """Operations take and return the caller's order of dimensions, and launches see this one. None stays None."""
    return x.transpose(1, 2) if bshd and x is not None else x


def with_contiguous_rows(x: AnyTensor) -> AnyTensor:
    """A copy, if the last dimension is not contiguous. None stays None."""
    return x if x is None or x.stride(3) == 1 or x.shape[3] <= 1 else x.contiguous()


@triton.jit
def nth_row(x: Strided, n: tl.tensor, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Rows are counted through all heads and batches."""
    return address(x, (n // rows // heads, n // rows % heads, n % rows))
