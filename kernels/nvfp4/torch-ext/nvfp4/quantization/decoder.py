# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Reading a matrix's values, whether it is NVFP4 or 16-bit."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Strided, address
from ..layouts import Matrix
from .numbers import widen_e2m1, widen_e4m3
from .scales import scale_offsets


class Source(NamedTuple):
    """A `Matrix`, as a kernel's argument."""

    data: Strided
    scales: Any

    @classmethod
    def of(cls, matrix: Matrix) -> "Source":
        return cls(Strided.of_rows(matrix.data), matrix.scales)


@triton.jit
def load_values(
    source: Source,
    row: tl.tensor,
    rows: tl.tensor,
    first: tl.tensor,
    depth: tl.tensor,
    DEPTH: tl.constexpr,
    LAYOUT: tl.constexpr,
) -> tl.tensor:
    """The values in DEPTH columns from `first`, and zero outside the matrix.

    A code times its scale has six significant bits, and comes as an exact float16. Padding is never read.
    """
    starts, real = address(source.data, (row[:, None],)), (row < rows)[:, None]
    if source.scales is None:
        column = first + tl.arange(0, DEPTH)[None, :]
        values = tl.load(starts + column, real & (column < depth), 0.0)
    else:
        ROWS: tl.constexpr = row.shape[0]
        BLOCKS: tl.constexpr = DEPTH // 16
        block = first // 16 + tl.arange(0, BLOCKS)
        real = real & (block < depth // 16)[None, :]
        scale_bytes = tl.load(source.scales + scale_offsets(row[:, None], block[None, :], depth // 16, LAYOUT), real, 0)
        scale = widen_e4m3(scale_bytes)[:, :, None]
        pairs = tl.load((starts + block[None, :] * 8)[:, :, None] + tl.arange(0, 8), real[:, :, None], 0)
        values = tl.join(widen_e2m1(pairs) * scale, widen_e2m1(pairs >> 4) * scale).reshape(ROWS, DEPTH)
    return values
