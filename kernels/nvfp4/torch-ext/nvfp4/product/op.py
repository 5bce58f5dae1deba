"""What both products share: the choice of path, and the bound on scratch."""

import os
from collections.abc import Iterator
from typing import NamedTuple

import torch

from .._runtime import Paths, Plan
from ..layouts import Matrix
from .float32 import multiply_in_pieces
from .results import Results
from .scratch import Scratch, chunks_within

TENSOR_CORES = "DROPIN_FP4_TENSOR_CORES"

# With the portable path's decoded weights, this leaves a quarter of 1 GiB for the last chunk's remainder.
DECODED_ACTIVATION_BYTES = 512 << 20

_PATHS = Paths(__package__, "blackwell", "hopper", "ampere", "portable")
# The fast paths choose their tiles and splits by the number of rows.
_INVARIANT_PATHS = Paths(__package__, "portable")


class Product(NamedTuple):
    """`results.out = alpha * x @ weights.T + bias`, of checked operands."""

    x: Matrix
    weights: Matrix
    results: Results
    scratch: Scratch
    is_invariant: bool = False  # a row's bits must not depend on the other rows

    def chunks(self) -> Iterator["Product"]:
        """Of rows, few enough to decode at once. An empty product has none."""
        if self.results.out.numel() == 0:
            return
        for rows in chunks_within(self.x.rows, 2 * self.x.depth, DECODED_ACTIVATION_BYTES):
            yield self._replace(x=self.x.part(rows), results=self.results.part(rows, slice(None)))

    def of_columns(self, columns: slice) -> "Product":
        return self._replace(weights=self.weights.part(columns), results=self.results.part(slice(None), columns))


def wants_tensor_cores() -> bool:
    choice = os.environ.get(TENSOR_CORES) or "0"
    if choice not in ("0", "1"):
        raise ValueError(f"{TENSOR_CORES} must be '0' or '1', got {choice!r}")
    return choice == "1"


def multiply(plan: Plan, x: Matrix, weights: Matrix, results: Results, is_invariant: bool = False) -> None:
    wants_tensor_cores()  # a misspelt choice is refused on every GPU
    product = Product(x, weights, results, Scratch(plan), is_invariant)
    if is_invariant:
        _INVARIANT_PATHS.build(plan, product)
    elif x.data.dtype == torch.float32 and results.out.numel():
        multiply_in_pieces(plan, product, _PATHS.build)
    else:
        _PATHS.build(plan, product)
