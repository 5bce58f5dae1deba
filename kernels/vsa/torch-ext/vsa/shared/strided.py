"""Addressing [batch, heads, rows, columns] tensors."""

from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor


class Strided(NamedTuple):
    """A tensor whose last dimension is contiguous."""

    data: Any
    batch_stride: Any
    head_stride: Any
    row_stride: Any


def strided(tensor: Tensor) -> Strided:
    """Copies a tensor whose last dimension is not contiguous, which an output's therefore must be."""
    if tensor.stride(3) != 1 and tensor.shape[3] > 1:
        tensor = tensor.contiguous()
    # A dimension of one may have any stride, which would only hide the others' alignment from the compiler.
    batch, heads, rows = (tensor.stride(axis) * (tensor.shape[axis] > 1) for axis in range(3))
    return Strided(tensor, batch, heads, rows)


@triton.jit
def head_start(x: Strided, batch: tl.tensor, head: tl.tensor) -> tl.tensor:
    return x.data + batch.to(tl.int64) * x.batch_stride + head.to(tl.int64) * x.head_stride


@triton.jit
def row_start(x: Strided, batch: tl.tensor, head: tl.tensor, row: tl.tensor) -> tl.tensor:
    return head_start(x, batch, head) + row.to(tl.int64) * x.row_stride


@triton.jit
def nth_row(x: Strided, n: tl.tensor, heads: tl.tensor, rows: tl.tensor) -> tl.tensor:
    """Rows are counted through all heads and batches."""
    return row_start(x, n // rows // heads, n // rows % heads, n % rows)
