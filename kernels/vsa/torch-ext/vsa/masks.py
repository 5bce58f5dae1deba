"""Choosing key blocks, and turning a choice into the lists that attention reads."""

import torch
from torch import Tensor

from . import selection
from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided
from .operands import FLOATS, Blocks, check_integer


def fused_topk_mask(scores: Tensor, topk: int) -> Tensor:
    """Mark exactly `min(topk, columns)` of each row's largest entries. Ties go to the lowest index; NaN ranks last.

    `scores` is float16, bfloat16 or float32 [batch, heads, rows, columns]. The result is bool, of the same shape.
    """
    check_strided("scores", scores, ("batch", "heads", "rows", "columns"), FLOATS)
    check_integer("topk", topk, 0)
    return ops.top_mask.default(scores, min(topk, scores.shape[3]))


def _map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """List the nonzero columns of [batch, heads, rows, columns], or of [heads, rows, columns] as a batch of one.

    Returns int32 indices of that shape, ascending and then -1, and their counts [batch, heads, rows].
    """
    return ops.select_by_mask.default(_batched(block_map).bool())


def checked_mask(block_map: Tensor, blocks: Blocks, device: torch.device) -> Tensor:
    """`block_map` as bool, with one batch entry for each of q's."""
    mask = _batched(block_map)
    batch = 1 if mask.shape[0] == 1 else blocks.batch
    check_strided("block_map", mask, (batch, *blocks[1:]), (mask.dtype,), device)
    return mask.bool().expand(*blocks)


def _batched(block_map: Tensor) -> Tensor:
    if not isinstance(block_map, Tensor):
        raise TypeError(f"block_map must be a tensor, got {type(block_map).__name__}")
    if block_map.ndim not in (3, 4):
        raise ValueError(f"block_map must have 3 or 4 dimensions, got shape {list(block_map.shape)}")
    return block_map[None] if block_map.ndim == 3 else block_map


def fake_selection(like: Tensor, width: int) -> tuple[Tensor, Tensor]:
    rows = like.shape[:3]
    return like.new_empty((*rows, width), dtype=torch.int32), like.new_empty(rows, dtype=torch.int32)


torch.library.define(add_op_namespace_prefix("top_mask"), "(Tensor scores, SymInt topk) -> Tensor")
torch.library.impl(add_op_namespace_prefix("top_mask"), "default", selection.top_mask)

torch.library.define(add_op_namespace_prefix("select_by_mask"), "(Tensor mask) -> (Tensor, Tensor)")
torch.library.impl(add_op_namespace_prefix("select_by_mask"), "default", selection.select_by_mask)

torch.library.define(
    add_op_namespace_prefix("select_by_indices"),
    "(Tensor indices, Tensor counts, SymInt key_blocks) -> (Tensor, Tensor)",
)
torch.library.impl(add_op_namespace_prefix("select_by_indices"), "default", selection.select_by_indices)


@torch.library.register_fake(add_op_namespace_prefix("top_mask"))
def _fake_top_mask(scores: Tensor, topk: int) -> Tensor:
    return scores.new_empty(scores.shape, dtype=torch.bool)


@torch.library.register_fake(add_op_namespace_prefix("select_by_mask"))
def _fake_select_by_mask(mask: Tensor) -> tuple[Tensor, Tensor]:
    return fake_selection(mask, mask.shape[3])


@torch.library.register_fake(add_op_namespace_prefix("select_by_indices"))
def _fake_select_by_indices(indices: Tensor, counts: Tensor, key_blocks: int) -> tuple[Tensor, Tensor]:
    return fake_selection(indices, torch.sym_min(indices.shape[3], key_blocks))
