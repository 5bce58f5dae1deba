"""FastVideo's entry points for block-sparse attention."""

from typing import Any

from torch import Tensor

from .op import ATTEND, BY_INDICES, BY_MAP, ByIndices, ByMap


def block_sparse_attn(
    q: Tensor, k: Tensor, v: Tensor, block_map: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """Attend each block of 64 query slots to the real keys of the blocks that its row of `block_map` selects.

    Args:
        q: float16 or bfloat16 [batch, heads, query_blocks * 64, d].
        k, v: [batch, heads, key_blocks * 64, d]. Their padding has no effect, and gets a gradient of zero.
        block_map: [batch, heads, query_blocks, key_blocks], cast to bool. Without a batch, all entries share it.
        variable_block_sizes: integers [key_blocks], the number of real slots at the start of each block.

    Returns:
        The output, like q, and the base-2 log-sum-exp, float32 [batch, heads, query_blocks * 64]. Both are
        differentiable. A row with no keys gives 0 and -inf.
    """
    return ATTEND(BY_MAP(ByMap(q, k, v, block_map, variable_block_sizes, 64, bshd=False)))


def block_sparse_attn_from_indices(
    q: Tensor, k: Tensor, v: Tensor, q2k_idx: Tensor, q2k_num: Tensor, variable_block_sizes: Tensor
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn`, over the first `q2k_num[b, h, i]` blocks that `q2k_idx[b, h, i]` lists, in any order.

    A repeated index counts once, and one that is out of range is skipped.
    """
    return ATTEND(BY_INDICES(ByIndices(q, k, v, q2k_idx, q2k_num, variable_block_sizes, 64, bshd=False)))


block_sparse_attn_triton = block_sparse_attn_from_indices


def block_sparse_attn_128(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor | None = None,
    variable_block_sizes: Tensor | None = None,
    *,
    logical_block_map_128: Tensor | None = None,
    logical_variable_block_sizes_128: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn` with blocks of 128 slots. The keywords are FastVideo's names for the two before them."""
    selection = _either(block_map, variable_block_sizes, logical_block_map_128, logical_variable_block_sizes_128)
    return ATTEND(BY_MAP(ByMap(q, k, v, *selection, 128, bshd=False)))


def block_sparse_attn_256(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor | None = None,
    variable_block_sizes: Tensor | None = None,
    *,
    logical_block_map_256: Tensor | None = None,
    logical_variable_block_sizes_256: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn` with blocks of 256 slots. The keywords are FastVideo's names for the two before them."""
    selection = _either(block_map, variable_block_sizes, logical_block_map_256, logical_variable_block_sizes_256)
    return ATTEND(BY_MAP(ByMap(q, k, v, *selection, 256, bshd=False)))


def block_sparse_attn_128_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor | None = None,
    variable_block_sizes: Tensor | None = None,
    *,
    logical_block_map_128: Tensor | None = None,
    logical_variable_block_sizes_128: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn_128` for [batch, length, heads, d]. The log-sum-exp stays [batch, heads, length]."""
    selection = _either(block_map, variable_block_sizes, logical_block_map_128, logical_variable_block_sizes_128)
    return ATTEND(BY_MAP(ByMap(q, k, v, *selection, 128, bshd=True)))


def block_sparse_attn_256_bshd(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_map: Tensor | None = None,
    variable_block_sizes: Tensor | None = None,
    *,
    logical_block_map_256: Tensor | None = None,
    logical_variable_block_sizes_256: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """`block_sparse_attn_256` for [batch, length, heads, d]. The log-sum-exp stays [batch, heads, length]."""
    selection = _either(block_map, variable_block_sizes, logical_block_map_256, logical_variable_block_sizes_256)
    return ATTEND(BY_MAP(ByMap(q, k, v, *selection, 256, bshd=True)))


def _either(block_map: Any, sizes: Any, logical_map: Any, logical_sizes: Any) -> tuple[Any, Any]:
    """The map and the sizes, under whichever name each was given."""
    for name, given, logical in ("block_map", block_map, logical_map), ("variable_block_sizes", sizes, logical_sizes):
        if given is not None and logical is not None:
            raise TypeError(f"{name} must be given once, got it also as FastVideo's logical_{name}_*")
    return block_map if logical_map is None else logical_map, sizes if logical_sizes is None else logical_sizes
