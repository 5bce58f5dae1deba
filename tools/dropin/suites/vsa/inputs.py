"""Drawing vsa's inputs, on the default device."""

from collections.abc import Sequence
from typing import Literal

import torch
from torch import Tensor

# "strided" swaps the middle dimensions in memory and leaves gaps; "columns" swaps the last two.
Strides = Literal["contiguous", "strided", "unaligned", "columns"]
Scores = Literal["random", "ties", "equal", "tiny-gaps", "denormals", "special", "any-bits"]

_SPECIAL = (-torch.inf, torch.inf, torch.nan, -torch.nan, 0.0, -0.0, 1.0, -1.0)
_STEP = 1 / 32


def normal(shape: Sequence[int]) -> Tensor:
    """Drawn on the CPU, so that a case has the same values, and as much room in its tolerance, on every device."""
    return torch.randn(shape, device="cpu").to(torch.get_default_device())


def uniform(shape: Sequence[int]) -> Tensor:
    return torch.rand(shape, device="cpu").to(torch.get_default_device())


def lay_out(x: Tensor, strides: Strides) -> Tensor:
    """A copy of a tensor of three or four dimensions, with NaN in any gaps."""
    *outer, middle, rows, dim = x.shape
    if strides == "strided":
        return x.new_full((*outer, rows, middle, dim + 16), torch.nan).transpose(-3, -2)[..., :dim].copy_(x)
    if strides == "unaligned":
        return x.new_full((*outer, middle, rows, dim + 1), torch.nan)[..., 1:].copy_(x)
    return x.mT.contiguous().mT if strides == "columns" else x.contiguous()


def real_slots(sizes: Tensor, block: int) -> Tensor:
    """bool [slots, 1]."""
    return (torch.arange(block) < sizes[:, None]).view(-1, 1)


def tile_sizes(grid: Sequence[int], tile: Sequence[int] = (4, 4, 4)) -> Tensor:
    """The tokens in each tile."""
    t, h, w = ((whole - torch.arange(0, whole, edge)).clamp(max=edge) for whole, edge in zip(grid, tile, strict=True))
    return (t[:, None, None] * h[:, None] * w).flatten().int()


def exactly_pooled(batch: int, heads: int, sizes: Tensor, block: int, dim: int, spread: Tensor | float) -> Tensor:
    """Zero-padded blocks whose means, and the products of two such means, are exact in any order of summation.

    So every implementation finds the same scores and the same ties, and no rounding can flip a selection. A block is
    a mean of standard deviation `spread` plus noise in opposite pairs. All are multiples of 1/32 below 8, as bfloat16
    can hold.
    """
    lanes = torch.arange(block)
    partners = (sizes[:, None] - 1 - lanes).clamp(min=0)[:, :, None]
    noise = normal((batch, heads, len(sizes), block, dim))
    noise = _in_steps((noise - noise.gather(3, partners.expand_as(noise))) / 2**0.5, 4)
    means = _in_steps(normal((batch, heads, len(sizes), 1, dim)) * spread, 3)
    return (means + noise).flatten(2, 3).where(real_slots(sizes, block), 0)


def _in_steps(x: Tensor, limit: int) -> Tensor:
    return (x.clamp(-limit, limit) / _STEP).round() * _STEP


def draw_mask(shape: Sequence[int], density: float) -> Tensor:
    """A block map whose counts vary. Of three query blocks or more, the first selects all and the second none."""
    mask = uniform(shape) < density
    if shape[-2] >= 3:
        mask[..., 0, :], mask[..., 1, :] = True, False
    return mask


def shuffled_lists(mask: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Each row's blocks in a random order, followed by those that it must not read; and their counts."""
    return (uniform(mask.shape) - 2 * mask).argsort().to(dtype), mask.sum(-1).to(dtype)


def draw_scores(shape: Sequence[int], dtype: torch.dtype, kind: Scores) -> Tensor:
    integer, limits = {2: torch.int16, 4: torch.int32}[dtype.itemsize], torch.finfo(dtype)
    if kind == "any-bits":
        return torch.randint(torch.iinfo(integer).min, torch.iinfo(integer).max, shape, dtype=integer).view(dtype)
    if kind == "special":
        choices = torch.tensor([*_SPECIAL, limits.max, limits.min], dtype=dtype)
        return choices[torch.randint(len(choices), shape)]
    if kind in ("tiny-gaps", "denormals"):
        # Neighbouring values, of both signs.
        first = torch.tensor(1.0 if kind == "tiny-gaps" else 0.0, dtype=dtype).view(integer)
        sign = torch.randint(2, shape, dtype=integer) * torch.iinfo(integer).min
        return (first + torch.randint(8, shape, dtype=integer) | sign).view(dtype)
    if kind == "equal":
        return torch.full(shape, 0.5, dtype=dtype)
    return torch.randn(shape, dtype=dtype) if kind == "random" else torch.randint(-2, 3, shape).to(dtype)
