"""FastVideo's entry point for pooling."""

from torch import Tensor

from .op import MEAN, Pooling


def fused_block_mean(x: Tensor, variable_block_sizes: Tensor, block_elements: int) -> Tensor:
    """Sum all the slots of each block in float32, padding included, and divide by the block's size.

    Args:
        x: float16, bfloat16 or float32 [batch, heads, blocks * block_elements, d].
        variable_block_sizes: integers [blocks]. A size of 0 gives NaN or an infinity.
        block_elements: the slots in a block.

    Returns:
        [batch, heads, blocks, d] in x's dtype.
    """
    return MEAN(Pooling(x, variable_block_sizes, block_elements))
