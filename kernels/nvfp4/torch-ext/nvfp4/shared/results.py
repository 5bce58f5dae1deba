"""From float32 sums to the product: alpha, the bias, and adding up splits of the depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from .decoder import stride_of
from .scales import grid_of_tiles, tile_of_program

_SUMMED_COLUMNS = 256


class Results(NamedTuple):
    """`out = alpha * sums + bias`, rounded once. `alpha` has one element, or one for each column."""

    out: Tensor
    alpha: Tensor | None = None
    bias: Tensor | None = None

    def part(self, rows: slice, columns: slice) -> "Results":
        alpha = self.alpha[columns] if self.alpha is not None and self.alpha.numel() > 1 else self.alpha
        return Results(self.out[rows, columns], alpha, None if self.bias is None else self.bias[columns])

    def arguments(self) -> tuple[Tensor | int | None, ...]:
        return self.out, self.out.stride(0), self.alpha, stride_of(self.alpha), self.bias


@triton.jit
def finish(
    sums: tl.tensor, alpha: tl.tensor, alpha_stride: tl.tensor, bias: tl.tensor, column: tl.tensor, columns: tl.tensor,
    FACTOR: tl.constexpr = 1.0,
) -> tl.tensor:  # fmt: skip
    """`column` broadcasts against `sums`, which are too small by FACTOR, a power of two."""
    if alpha is None:
        values = sums * FACTOR
    else:
        values = sums * (tl.load(alpha + column * alpha_stride, column < columns, 0.0) * FACTOR)
    if bias is not None:
        values += tl.load(bias + column, column < columns, 0.0).to(tl.float32)
    return values


@triton.jit(do_not_specialize=["alpha_stride", "splits", "rows"])
def add_splits(
    partials: tl.tensor, splits: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    out: tl.tensor, out_stride: tl.tensor, alpha: tl.tensor, alpha_stride: tl.tensor, bias: tl.tensor,
    COLUMNS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """In a fixed order, so that results repeat bit for bit."""
    row, first = tile_of_program(columns, 1, COLUMNS)
    column = first + tl.arange(0, COLUMNS)
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    sums = tl.zeros([COLUMNS], tl.float32)
    for batch in range(0, splits, 8):
        for i in tl.static_range(8):  # eight loads in flight
            sums += tl.load(
                partials + ((batch + i) * rows + row) * columns + column, (column < columns) & (batch + i < splits), 0.0
            )
    tl.store(
        out + row * out_stride + column, finish(sums, alpha, alpha_stride, bias, column, columns), column < columns
    )


@contextmanager
def in_splits(results: Results, splits: int, overlaps: bool = False) -> Iterator[Results]:
    """Yield where a launch writes: the results themselves, or [splits * rows, columns] sums that are then added up.

    With `overlaps`, the addition is scheduled while that launch still runs, which needs Hopper.
    """
    if splits == 1:
        yield results
        return
    rows, columns = results.out.shape
    partials = results.out.new_empty((splits * rows, columns), dtype=torch.float32)
    yield Results(partials)
    add_splits[grid_of_tiles((rows, columns), 1, _SUMMED_COLUMNS)](
        partials, splits, rows, columns, *results.arguments(), _SUMMED_COLUMNS, overlaps,
        num_warps=2, enable_fp_fusion=True, **({"launch_pdl": True} if overlaps else {}),
    )  # fmt: skip
