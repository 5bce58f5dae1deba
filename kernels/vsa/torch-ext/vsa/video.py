"""FastVideo's entry points for the whole operator."""

from collections.abc import Sequence

from torch import Tensor

from .operands import check_gate, check_integer, checked_block, checked_blocks, checked_sizes
from .video_ops import attend_both_branches


def video_sparse_attn(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """Attend between the blocks' means, then each query block to the tokens of its `topk` best key blocks.

    Args:
        q: float16 or bfloat16 [batch, heads, query_blocks * slots, d], in tile order.
        k, v: [batch, heads, key_blocks * slots, d]. The padding of all three must be zero, since means include it.
        variable_block_sizes: integers [key_blocks], the number of real slots at the start of each block; at least 1.
        q_variable_block_sizes: the same, for the query blocks.
        topk: how many key blocks each query block attends to.
        block_size: the slots in a block, 64, 128 or 256; or a tile of that volume, as three extents or a cube's edge.
        compress_attn_weight: the gate, shaped like q, in its dtype or float32. None means 1.

    Returns:
        `sparse + coarse * gate`, rounded once. It is shaped like q, and has the gate's dtype if there is one.
    """
    sizes = (variable_block_sizes, q_variable_block_sizes)
    return _check_and_attend(q, k, v, *sizes, topk, block_size, compress_attn_weight, bshd=False)


def video_sparse_attn_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    variable_block_sizes: Tensor,
    q_variable_block_sizes: Tensor,
    topk: int,
    block_size: int | Sequence[int] = 64,
    compress_attn_weight: Tensor | None = None,
) -> Tensor:
    """`video_sparse_attn` for [batch, length, heads, d], which the gate and the result are too."""
    sizes = (variable_block_sizes, q_variable_block_sizes)
    return _check_and_attend(q, k, v, *sizes, topk, block_size, compress_attn_weight, bshd=True)


def _check_and_attend(
    q: Tensor, k: Tensor, v: Tensor, sizes: Tensor, q_sizes: Tensor,
    topk: int, block_size: int | Sequence[int], gate: Tensor | None, bshd: bool,
) -> Tensor:  # fmt: skip
    block = checked_block(block_size)
    blocks = checked_blocks(q, k, v, block, bshd)
    check_integer("topk", topk, 0)
    check_gate("compress_attn_weight", gate, q)
    sizes = checked_sizes("variable_block_sizes", sizes, blocks.keys, q.device)
    q_sizes = checked_sizes("q_variable_block_sizes", q_sizes, blocks.queries, q.device)
    return attend_both_branches(q, k, v, gate, sizes, q_sizes, min(topk, blocks.keys), block, bshd)
