"""The whole operator in one call, for tokens in raster order."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from ._runtime import check_number
from .operands import check_gate, check_qkv, checked_triple
from .padding import pad, unpad
from .tiling import VSA_TILE_SIZE, Triple, checked_tile, construct_variable_block_sizes, count_tiles, token_slots
from .video_ops import attend_both_branches

# In floating point (1 - 0.7) * 10 exceeds 3, and would be rounded up to 4.
_ROUNDING_SLACK = 1e-9


def video_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int],
    sparsity: float,
    gate: Tensor | None = None,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
) -> Tensor:
    """Video Sparse Attention over a grid of tokens: tiles them, calls `video_sparse_attn` and untiles its result.

    Args:
        q, k, v: float16 or bfloat16 [batch, heads, T * H * W, d], in raster order: W varies fastest.
        grid: (T, H, W).
        sparsity: from 0 to 1. Each tile attends to `ceil((1 - sparsity) * tiles)` tiles, and to at least one.
        gate: multiplies the coarse branch. It is shaped like q, in its dtype or float32. None means 1.
        tile_size: a tile's extents, whose product is 64, 128 or 256.

    Returns:
        The output in raster order. It is shaped like q, and has the gate's dtype if there is one.
    """
    grid, tile = checked_triple("grid", grid), checked_tile(tile_size)
    check_qkv(q, k, v, ("batch", "heads", "length", "d"))
    for name, tokens in (("q", q), ("k", k)):
        if tokens.shape[2] != math.prod(grid):
            raise ValueError(f"{name} must have the {math.prod(grid)} tokens of grid {grid}, got {tokens.shape[2]}")
    check_gate("gate", gate, q)
    check_number("sparsity", sparsity)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, got {sparsity}")

    slots, sizes = _tiling_for(q, grid, tile)
    tiles, block = sizes.shape[0], math.prod(tile)
    topk = max(math.ceil((1 - sparsity) * tiles - _ROUNDING_SLACK), 1)
    q, k, v = (pad(x, 2, slots, tiles * block) for x in (q, k, v))
    gate = None if gate is None else pad(gate, 2, slots, tiles * block)
    return unpad(attend_both_branches(q, k, v, gate, sizes, sizes, topk, block, bshd=False), 2, slots)


def _tiling_for(q: Tensor, grid: Triple, tile: Triple) -> tuple[Tensor, Tensor]:
    """A traced or captured call computes its own, since it has no values to cache and could outlive an entry."""
    if (
        torch.compiler.is_compiling()
        or type(q) is not Tensor
        or (q.is_cuda and torch.cuda.is_current_stream_capturing())
    ):
        return _tiling(grid, tile, q.device)
    return _cached_tiling(grid, tile, q.device, torch.cuda.current_stream(q.device) if q.is_cuda else None)


@functools.lru_cache(maxsize=32)
def _cached_tiling(grid: Triple, tile: Triple, device: torch.device, _stream: object) -> tuple[Tensor, Tensor]:
    """One entry for each stream, since another stream could read it before it is written."""
    with torch.inference_mode(False):  # or a later training step could not save it for backward
        return _tiling(grid, tile, device)


def _tiling(grid: Triple, tile: Triple, device: torch.device) -> tuple[Tensor, Tensor]:
    return token_slots(grid, tile, device), construct_variable_block_sizes(grid, count_tiles(grid, tile), device, tile)
