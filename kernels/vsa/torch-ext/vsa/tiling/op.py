"""Tiling as steps of another operation's plan. Tiles are contiguous [1, heads, slots, d], with zeros for padding."""

from typing import NamedTuple

import torch

from .._runtime import Operand, Paths, Plan
from .grid import Tiling

_PATHS = Paths(__package__, "portable")


class Move(NamedTuple):
    tiling: Tiling
    raster: Operand  # [batch, heads, tokens, d], with any strides
    tiled: Operand  # some of those heads, counted through all batches
    first: int  # of them
    to_tiles: bool


class Count(NamedTuple):
    tiling: Tiling
    sizes: Operand


def tile(plan: Plan, tiling: Tiling, raster: Operand, tiled: Operand, first: int = 0) -> None:
    _PATHS.build(plan, Move(tiling, raster, tiled, first, to_tiles=True))


def untile(plan: Plan, tiling: Tiling, raster: Operand, tiled: Operand, first: int = 0) -> None:
    _PATHS.build(plan, Move(tiling, raster, tiled, first, to_tiles=False))


def tile_sizes(plan: Plan, tiling: Tiling) -> Operand:
    sizes = plan.empty((tiling.tiles,), torch.int32)
    _PATHS.build(plan, Count(tiling, sizes))
    return sizes
