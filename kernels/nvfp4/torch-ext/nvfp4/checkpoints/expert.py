"""One expert, as checkpoints hold it and as `experts_fp4` wants it."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..layouts import BLOCK
from .arrangement import in_linear_order


class Projection(NamedTuple):
    codes: Tensor  # bytes [N, K / 2]
    scales: Tensor  # linear bytes [N, K / 16]
    alpha: Tensor  # one element


class Expert(NamedTuple):
    gate: Projection | None
    up: Projection
    down: Projection


class Stack(NamedTuple):
    """The operands of one grouped product. Where it has two projections, their rows alternate."""

    codes: Tensor
    scales: Tensor
    alpha: Tensor

    def write(self, index: int, *projections: Projection) -> None:
        codes, tiles, step = self.codes[index], self.scales[index], len(projections)
        rows, width = codes.shape
        linear = torch.zeros_like(tiles)
        for start, projection in enumerate(projections):
            codes[start::step] = projection.codes
            linear[start:rows:step, : 2 * width // BLOCK] = projection.scales
            self.alpha[index, start : start + 1].copy_(projection.alpha)
        ordered = in_linear_order(tiles)
        ordered.copy_(linear.view(ordered.shape))

    def read(self, index: int) -> list[Projection]:
        """Views, but for the scales."""
        codes, tiles, alpha = self.codes[index], self.scales[index], self.alpha[index]
        (rows, width), step = codes.shape, len(alpha)
        linear = in_linear_order(tiles).reshape(tiles.shape)[:rows, : 2 * width // BLOCK]
        return [Projection(codes[start::step], linear[start::step], alpha[start, None]) for start in range(step)]
