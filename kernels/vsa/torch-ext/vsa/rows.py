"""Reaching the rows of [batch, heads, rows, columns] tensors."""

import triton
import triton.language as tl

from ._runtime import AnyTensor, Strided, address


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
