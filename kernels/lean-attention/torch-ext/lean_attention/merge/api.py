"""The public signature."""

from torch import Tensor

from .op import MERGE, States


def merge_attention_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The attention over all shards, from what `decode_attention(..., return_lse=True)` or flash-mla gave for each.

    Args:
        outputs: float16, bfloat16 or float32 [shards, batch, heads, d_v], or as flash-mla's decode gives them,
            [shards, batch, tokens, heads, d_v].
        lses: float32 [shards, batch, heads] or [shards, batch, heads, tokens], natural logarithms. Either infinity
            marks a state without keys, whose output is not read.

    Returns:
        `(output, lse)`, shaped as one shard's, so they can be merged again. Where every shard is empty they are 0 and
        -inf. Both are differentiable in `outputs` and `lses`.
    """
    return MERGE(States(outputs, lses))
