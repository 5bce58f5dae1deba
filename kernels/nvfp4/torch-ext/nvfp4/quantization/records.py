"""The checked work that a path is given, with the operands that it fills."""

from typing import NamedTuple

from .._runtime import Operand, Paths
from ..layouts import Matrix

PATHS = Paths(__package__, "portable")


class Rounding(NamedTuple):
    x: Operand  # [rows, K], where uint8 is e4m3
    global_scale: Operand | float
    inverted: bool
    layout: int
    codes: Operand
    scales: Operand
    row_scales: Operand | None  # if each row gets its own global scale
    out_scale: Operand | float | None  # multiplies `row_scales`
    measure: str  # of the error that chooses between 4 and 6, or empty for always 6


class Decoding(NamedTuple):
    matrix: Matrix
    factors: Operand | float | None
    out: Operand


class Tiling(NamedTuple):
    linear: Operand  # [matrices, rows, blocks], contiguous
    tiled: Operand
