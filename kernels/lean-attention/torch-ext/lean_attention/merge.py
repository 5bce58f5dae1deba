"""Combining attention over disjoint shards of each request's tokens."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_tensor
from .operands import FLOATS, LARGEST_HEAD_SIZE
from .portable.states import merge_states


def merge_attention_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    """The attention over all shards, from what `decode_attention(..., return_lse=True)` gave for each.

    Args:
        outputs: float16, bfloat16 or float32 [shards, batch, heads, d_v].
        lses: float32 [shards, batch, heads], natural logarithms. Where one is -inf, its output is not read.

    Returns:
        `(output, lse)`, which can be merged again. Where every shard is empty they are 0 and -inf.
    """
    check_tensor("outputs", outputs, ("shards", "batch", "heads", "d_v"), FLOATS)
    if not 1 <= outputs.shape[3] <= LARGEST_HEAD_SIZE:
        raise ValueError(f"outputs' last dimension must be from 1 to {LARGEST_HEAD_SIZE}, got {outputs.shape[3]}")
    check_tensor("lses", lses, outputs.shape[:3], (torch.float32,), outputs.device)
    return ops.merge_states.default(outputs, lses)


torch.library.define(add_op_namespace_prefix("merge_states"), "(Tensor outputs, Tensor lses) -> (Tensor, Tensor)")


@torch.library.register_fake(add_op_namespace_prefix("merge_states"))
def _allocate_outputs(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return outputs.new_empty(outputs.shape[1:]), lses.new_empty(lses.shape[1:])


@torch.library.impl(add_op_namespace_prefix("merge_states"), "default")
def _merge_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    out, lse = _allocate_outputs(outputs, lses)
    if lse.numel():
        merge_states(outputs, lses, out, lse)
    return out, lse
