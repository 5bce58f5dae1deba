"""Cutting a grid of tokens into tiles. Tiles, and the tokens within each, run in raster order; edge tiles are clipped.

These need no GPU.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from .._runtime import check_integer, check_strided
from ..operands import INTEGERS, checked_triple
from .grid import Triple, checked_tile, count_tiles

VSA_TILE_SIZE = (4, 4, 4)


def get_tile_partition_indices(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: torch.device | str
) -> Tensor:
    """The raster index of each token, listed in tile order without padding; int64."""
    grid, tile = checked_triple("dit_seq_shape", dit_seq_shape), checked_triple("tile_size", tile_size)
    return _token_slots(grid, tile, device).argsort()


def get_reverse_tile_partition_indices(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int], device: torch.device | str
) -> Tensor:
    """The inverse of `get_tile_partition_indices`."""
    return get_tile_partition_indices(dit_seq_shape, tile_size, device).argsort()


def construct_variable_block_sizes(
    dit_seq_shape: Sequence[int],
    num_tiles: Sequence[int],
    device: torch.device | str,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
) -> Tensor:
    """The number of tokens in each tile; int32."""
    grid, tile = checked_triple("dit_seq_shape", dit_seq_shape), checked_triple("tile_size", tile_size)
    t, h, w = (
        (extent - edge * torch.arange(count, dtype=torch.int32, device=device)).clamp(0, edge)
        for extent, edge, count in zip(grid, tile, checked_triple("num_tiles", num_tiles), strict=True)
    )
    return (t[:, None, None] * h[:, None] * w).flatten()


def get_non_pad_index(variable_block_sizes: Tensor, max_block_size: int) -> Tensor:
    """The positions of the real slots, ascending; int64. Their number is data, so this waits for the device."""
    check_strided("variable_block_sizes", variable_block_sizes, ("blocks",), INTEGERS)
    check_integer("max_block_size", max_block_size, 1)
    lanes = torch.arange(max_block_size, device=variable_block_sizes.device)
    return (lanes < variable_block_sizes.long()[:, None]).flatten().nonzero().flatten()


def build_vsa_metadata(
    dit_seq_shape: Sequence[int], tile_size: Sequence[int] = VSA_TILE_SIZE, device: torch.device | str = "cuda"
) -> dict[str, Any]:
    """All that tiling a grid needs, under FastVideo's names."""
    grid, tile = checked_triple("dit_seq_shape", dit_seq_shape), checked_tile(tile_size)
    device, tiles = _canonicalize_device(device), count_tiles(grid, tile)
    real_slots, partition = _token_slots(grid, tile, device).sort()
    return {
        "tile_partition_indices": partition,
        "reverse_tile_partition_indices": partition.argsort(),
        "variable_block_sizes": construct_variable_block_sizes(grid, tiles, device, tile),
        "non_pad_index": real_slots,
        "num_tiles": tiles,
        "max_block_size": math.prod(tile),
    }


def _canonicalize_device(device: torch.device | str) -> torch.device:
    """`device`, with a bare "cuda" resolved to the current GPU."""
    device = torch.device(device)
    if device.type == "cuda" and device.index is None:
        return torch.device("cuda", torch.cuda.current_device())
    return device


def _token_slots(grid: Triple, tile: Triple, device: torch.device | str) -> Tensor:
    """For each token in raster order, its slot among the padded tiles. Never waits for the device."""
    tiles = lanes = torch.zeros((), dtype=torch.int64, device=device)
    for extent, edge, count in zip(grid, tile, count_tiles(grid, tile), strict=True):
        positions = torch.arange(extent, device=device)
        own_tile = positions // edge
        tiles = tiles[..., None] * count + own_tile
        lanes = lanes[..., None] * (extent - own_tile * edge).clamp(max=edge) + positions % edge
    return (tiles * math.prod(tile) + lanes).flatten()
