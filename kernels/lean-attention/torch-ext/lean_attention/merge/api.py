"""The public signature."""

from torch import Tensor

from .op import MERGE, States


def merge_attention_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The attention over all shards, from what `decode_attention(..., return_lse=True)` gave for each.

    Args:
        outputs: float16, bfloat16 or float32 [shards, batch, heads, d_v].
        lses: float32 [shards, batch, heads], natural logarithms. Where one is -inf, its output is not read.

    Returns:
        `(output, lse)`, which can be merged again. Where every shard is empty they are 0 and -inf.
    """
    return MERGE(States(outputs, lses))
