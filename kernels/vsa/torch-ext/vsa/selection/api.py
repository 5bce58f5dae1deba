"""FastVideo's entry points for selection."""

from torch import Tensor

from .op import LIST_MAP, TOP_MASK, Map, Top


def fused_topk_mask(scores: Tensor, topk: int) -> Tensor:
    """Mark exactly `min(topk, columns)` of each row's largest entries. Ties go to the lowest index; NaN ranks last.

    `scores` is float16, bfloat16 or float32 [batch, heads, rows, columns]. The result is bool, of the same shape.
    """
    return TOP_MASK(Top(scores, topk))


def _map_to_index(block_map: Tensor) -> tuple[Tensor, Tensor]:
    """List the nonzero columns of [batch, heads, rows, columns], or of [heads, rows, columns] as a batch of one.

    Returns int32 indices of that shape, ascending and then -1, and their counts [batch, heads, rows].
    """
    return LIST_MAP(Map(block_map, None))
