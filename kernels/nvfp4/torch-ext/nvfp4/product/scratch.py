"""A bound on scratch, for products of any size: chunks of rows, which take turns in the same memory."""

import math

import torch

from .._runtime import Operand, Plan, cdiv
from ..layouts import TILE_ROWS, Matrix
from ..quantization.dequantizer import decode
from ..quantization.records import Decoding


def chunks_within(rows: int, row_bytes: int, most_bytes: int) -> list[slice]:
    """Chunks of `most_bytes` at most, or of one tile of scales. The first is the longest, so the rest fit there."""
    if rows * row_bytes < most_bytes:
        return [slice(0, None)]
    tiles = cdiv(rows, TILE_ROWS)
    count = int(cdiv(tiles, max(most_bytes // (TILE_ROWS * row_bytes), 1)))
    starts = [cdiv(tiles * chunk, count) * TILE_ROWS for chunk in range(count)]
    return [slice(start, stop) for start, stop in zip(starts, [*starts[1:], rows], strict=True)]


class Scratch:
    def __init__(self, plan: Plan) -> None:
        self._plan = plan
        self._held: dict[tuple[str, torch.dtype], Operand] = {}

    def take(self, purpose: str, shape: tuple[int, int], dtype: torch.dtype) -> Operand:
        """A contiguous matrix, in the memory that was last taken for this purpose if it fits there."""
        held = self._held.get((purpose, dtype))
        if held is not None and math.prod(shape) <= held.numel():
            return held.as_strided(shape, (shape[1], 1))
        self._held[purpose, dtype] = fresh = self._plan.empty(shape, dtype)
        return fresh

    def decoded(self, purpose: str, matrix: Matrix, dtype: torch.dtype) -> Matrix:
        """Its values, contiguous."""
        values = self.take(purpose, (matrix.rows, matrix.depth), dtype)
        decode(self._plan, Decoding(matrix, None, values))
        return Matrix(values)
