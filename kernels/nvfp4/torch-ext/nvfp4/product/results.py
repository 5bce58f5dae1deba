# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""From float32 sums to the product: alpha, the bias, and adding up splits of the depth."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime import Operand, Options, Plan, Strided, address, is_tensor, varying
from ..quantization.factors import Factors, load_factors
from ..quantization.scales import grid_of_tiles, tile_of_program
from .scratch import Scratch

_SUMMED_COLUMNS = tl.constexpr(256)


class Results(NamedTuple):
    """`out = alpha * sums + bias`, rounded once. `alpha` is a number, or has one element or one for each column."""

    out: Operand
    alpha: Any = None
    bias: Operand | None = None

    def part(self, rows: slice, columns: slice) -> "Results":
        alpha = self.alpha[columns] if is_tensor(self.alpha) and self.alpha.numel() > 1 else self.alpha
        return Results(self.out[rows, columns], alpha, None if self.bias is None else self.bias[columns])


class Target(NamedTuple):
    """`Results`, as a kernel's argument."""

    out: Strided
    alpha: Factors
    bias: Any

    @classmethod
    def of(cls, results: Results) -> "Target":
        # Not `of_rows`, whose stride for a single row would be another binary's.
        return cls(Strided(results.out, results.out.strides[:1]), Factors.of(results.alpha), results.bias)


class Output(NamedTuple):
    """With its shape."""

    target: Target
    rows: Any
    columns: Any

    @classmethod
    def of(cls, results: Results) -> "Output":
        rows, columns = results.out.shape
        return cls(Target.of(results), varying(rows), columns)


@triton.jit
def load_terms(target: Target, column: tl.tensor, columns: tl.tensor, FACTOR: tl.constexpr) -> tl.tuple:
    """For `sums * factor + bias`, where sums are too small by FACTOR, a power of two. Gluon may call it too."""
    factor = load_factors(target.alpha, column, columns, 0.0) * FACTOR
    if target.bias is None:
        return factor, tl.cast(0.0, tl.float32)
    else:
        return factor, tl.load(target.bias + column, column < columns, 0.0).to(tl.float32)


@triton.jit
def finish(sums: tl.tensor, target: Target, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """`column` broadcasts against `sums`."""
    factor, bias = load_terms(target, column, columns, 1.0)
    return sums * factor + bias


@triton.jit(do_not_specialize=["splits", "rows"])
def add_splits(partials: tl.tensor, splits: tl.tensor, rows: tl.tensor, columns: tl.tensor, target: Target) -> None:
    """In a fixed order, so that results repeat bit for bit."""
    row, first = tile_of_program(columns, 1, _SUMMED_COLUMNS)
    column = first + tl.arange(0, _SUMMED_COLUMNS)
    sums = tl.zeros([_SUMMED_COLUMNS], tl.float32)
    for batch in range(0, splits, 8):
        for i in tl.static_range(8):  # eight loads in flight
            sums += tl.load(
                partials + ((batch + i) * rows + row) * columns + column, (column < columns) & (batch + i < splits), 0.0
            )
    tl.store(address(target.out, (row,)) + column, finish(sums, target, column, columns), column < columns)


@contextmanager
def in_splits(plan: Plan, scratch: Scratch, results: Results, splits: int) -> Iterator[Target]:
    """Yield where a launch writes: the results themselves, or [splits * rows, columns] sums that are then added up."""
    if splits == 1:
        yield Target.of(results)
        return
    rows, columns = results.out.shape
    partials = scratch.take("partials", (splits * rows, columns), torch.float32)
    yield Target.of(Results(partials))
    plan.launch(
        add_splits,
        grid_of_tiles((rows, columns), 1, _SUMMED_COLUMNS.value),
        Options(warps=2),
        partials=partials,
        splits=splits,
        rows=rows,
        columns=columns,
        target=Target.of(results),
    )
