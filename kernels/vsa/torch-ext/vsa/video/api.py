"""The whole operator: FastVideo's entry points on tiled tokens, and one call for tokens in raster order."""

from collections.abc import Sequence

from torch import Tensor

from ..operands import checked_block, checked_triple
from ..tiling.api import VSA_TILE_SIZE
from ..tiling.grid import checked_tile
from .op import Video, attend
from .raster import RASTER, Raster, count_selected


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | float | None = None,
) -> Tensor:
    """Attend between the blocks' means, then each query block to the tokens of its `topk` best key blocks.

    Args:
        q: float16 or bfloat16 [batch, heads, query_blocks * slots, d], in tile order.
        k, v: [batch, heads, key_blocks * slots, d]. The padding of all three must be zero, since means include it.
        variable_block_sizes: integers [key_blocks], the number of real slots at the start of each block; at least 1.
        q_variable_block_sizes: the same, for the query blocks.
        topk: how many key blocks each query block attends to.
        block_size: the slots in a block, 64, 128 or 256; or a tile of that volume, as three extents or a cube's edge.
        compress_attn_weight: the gate: a number, or a tensor like q, in its dtype or float32. None means 1.

    Returns:
        `sparse + coarse * gate`, rounded once. It is shaped like q, and has the gate's dtype if that is a tensor.
    """
    block = checked_block(block_size)
    return attend(
        Video(q, k, v, compress_attn_weight, variable_block_sizes, q_variable_block_sizes, topk, block, False)
    )


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | float | None = None,
) -> Tensor:
    """`video_sparse_attn` for [batch, length, heads, d], which the gate and the result are too."""
    block = checked_block(block_size)
    return attend(Video(q, k, v, compress_attn_weight, variable_block_sizes, q_variable_block_sizes, topk, block, True))


def video_sparse_self_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int],
    compress_attn_weight: Tensor | float | None = None,
) -> Tensor:
    """`video_sparse_attn` as the package `vsa` has it, and SGLang calls it: the queries have the keys' sizes."""
    block = checked_block(block_size)
    return attend(Video(q, k, v, compress_attn_weight, variable_block_sizes, variable_block_sizes, topk, block, False))


def video_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int],
    sparsity: float,
    gate: Tensor | float | None = None,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
) -> Tensor:
    """Video Sparse Attention over a grid of tokens: tiles them, calls `video_sparse_attn` and untiles its result.

    Args:
        q, k, v: float16 or bfloat16 [batch, heads, T * H * W, d], in raster order: W varies fastest.
        grid: (T, H, W).
        sparsity: from 0 to 1. Each tile attends to `ceil((1 - sparsity) * tiles)` tiles, and to at least one.
        gate: multiplies the coarse branch. A number, or a tensor like q, in its dtype or float32. None means 1.
        tile_size: a tile's extents, whose product is 64, 128 or 256.

    Returns:
        The output in raster order. It is shaped like q, and has the gate's dtype if that is a tensor.
    """
    grid, tile = checked_triple("grid", grid), checked_tile(tile_size)
    return RASTER(Raster(q, k, v, gate, *grid, *tile, False, count_selected(sparsity, grid, tile)))


def video_attention_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    grid: Sequence[int],
    sparsity: float,
    gate: Tensor | float | None = None,
    tile_size: Sequence[int] = VSA_TILE_SIZE,
) -> Tensor:
    """`video_attention` for [batch, T * H * W, heads, d], which the gate and the result are too."""
    grid, tile = checked_triple("grid", grid), checked_tile(tile_size)
    return RASTER(Raster(q, k, v, gate, *grid, *tile, True, count_selected(sparsity, grid, tile)))
