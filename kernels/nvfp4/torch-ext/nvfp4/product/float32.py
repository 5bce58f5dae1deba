# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Float32 activations on 16-bit tensor cores: each row becomes three of bfloat16, whose sum is exactly that row.

A row is first scaled by a power of two, so that neither its last bits nor its sums leave float32's range.
"""

from collections.abc import Callable
from typing import TYPE_CHECKING

import torch
import triton
import triton.language as tl

from .._runtime import Options, Plan, Strided, address, cdiv
from ..layouts import Matrix
from ..quantization.factors import load_factors
from ..quantization.scales import grid_of_tiles, tile_of_program
from .results import Results, Target

if TYPE_CHECKING:
    from .op import Product

# For the pieces and their sums. The path that multiplies them needs about as much again.
PIECE_BYTES = 256 << 20

_PIECES = tl.constexpr(3)
_STEP = tl.constexpr(2048)
_JOINED_COLUMNS = tl.constexpr(512)
_LARGEST_EXPONENT = tl.constexpr(32)  # of a scaled row
_INFINITY = tl.constexpr(float("inf"))


@triton.jit
def _power_of_two(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def split_row(x: Strided, pieces: tl.tensor, units: tl.tensor, depth: tl.tensor) -> None:
    """`units` gets what the row's pieces must be multiplied by."""
    row = tl.program_id(0).to(tl.int64)
    exponents = tl.zeros([_STEP], tl.int32)
    for first in range(0, depth, _STEP):
        column = first + tl.arange(0, _STEP)
        bits = tl.load(address(x, (row,)) + column, column < depth, 0.0).to(tl.int32, bitcast=True)
        exponents = tl.maximum(exponents, bits >> 23 & 0xFF)
    shift = tl.minimum(127 + _LARGEST_EXPONENT - tl.max(exponents), 126)
    tl.store(units + row, _power_of_two(-shift))

    for first in range(0, depth, _STEP):
        column = first + tl.arange(0, _STEP)
        rest = tl.load(address(x, (row,)) + column, column < depth, 0.0) * _power_of_two(shift)
        for index in tl.static_range(_PIECES):
            piece = rest.to(tl.bfloat16)
            tl.store(pieces + (row * _PIECES + index) * depth + column, piece, column < depth)
            # An infinity stays whole in the first piece.
            rest = tl.where(tl.abs(rest) < _INFINITY, rest - piece.to(tl.float32), 0.0)


@triton.jit
def join_pieces(sums: tl.tensor, units: tl.tensor, target: Target, columns: tl.tensor) -> None:
    row, first = tile_of_program(columns, 1, _JOINED_COLUMNS)
    column = first + tl.arange(0, _JOINED_COLUMNS)
    total = tl.zeros([_JOINED_COLUMNS], tl.float32)
    for index in tl.static_range(_PIECES - 1, -1, -1):  # the smallest first
        total += tl.load(sums + (row * _PIECES + index) * columns + column, column < columns, 0.0)
    values = total * load_factors(target.alpha, column, columns, 0.0) * tl.load(units + row)
    if target.bias is not None:
        values += tl.load(target.bias + column, column < columns, 0.0).to(tl.float32)
    tl.store(address(target.out, (row,)) + column, values, column < columns)


def multiply_in_pieces(plan: Plan, call: "Product", multiply: Callable[[Plan, "Product"], None]) -> None:
    """`multiply` adds the product of a chunk's pieces."""
    columns, depth, count = call.weights.rows, call.weights.depth, _PIECES.value
    step = max(1, PIECE_BYTES // (count * (2 * depth + 4 * columns)))
    if step > 256:
        step -= step % 256  # whole tiles of rows
    for chunk in range(cdiv(call.x.rows, step)):
        part = slice(chunk * step, (chunk + 1) * step)
        x, results = call.x.data[part], call.results.part(part, slice(None))
        rows = x.shape[0]
        pieces = call.scratch.take("pieces", (count * rows, depth), torch.bfloat16)
        sums = call.scratch.take("sums", (count * rows, columns), torch.float32)
        units = call.scratch.take("units", (rows, 1), torch.float32)
        plan.launch(split_row, (rows,), Options(warps=8), x=Strided.of_rows(x), pieces=pieces, units=units, depth=depth)
        multiply(plan, call._replace(x=Matrix(pieces), results=Results(sums)))
        grid = grid_of_tiles((rows, columns), 1, _JOINED_COLUMNS.value)
        plan.launch(join_pieces, grid, Options(), sums=sums, units=units, target=Target.of(results), columns=columns)
