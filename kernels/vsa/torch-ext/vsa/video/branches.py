"""Both branches as steps of one plan, and what they keep for the backward pass."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._runtime import AnyTensor, Operand, Plan
from ..operands import Blocks
from ..rows import with_contiguous_rows
from ..sparse.steps import Inputs, Mix, attend
from .coarse import Coarse, attend_coarsely


class Kept(NamedTuple):
    """All are contiguous. The first three are [batch, heads, ...], and the rest make a `Coarse`."""

    sparse: AnyTensor  # that branch's output; None in inference
    lse: AnyTensor
    indices: AnyTensor
    q_means: AnyTensor
    k_means: AnyTensor
    v_means: AnyTensor
    weights: AnyTensor
    coarse: AnyTensor


KEPT_SCHEMA = ", ".join(f"Tensor {name}" for name in Kept._fields)


def new_output(q: AnyTensor, k: AnyTensor, v: AnyTensor, gate: AnyTensor, *_: object) -> AnyTensor:
    return (q if gate is None else gate).new_empty(q.shape)


def new_kept(q: AnyTensor, blocks: Blocks, block: int, topk: int, trains: bool) -> Kept:
    """Of q, only the dtype, the device and the head size count."""
    (batch, heads, queries, keys), dim = blocks, q.shape[3]
    coarse = ((queries, dim), (keys, dim), (keys, dim), (queries, keys), (queries, dim))
    return Kept(
        q.new_empty((batch, heads, queries * block, dim)) if trains else None,
        q.new_empty((batch, heads, queries * block), dtype=torch.float32),
        q.new_empty((batch, heads, queries, topk), dtype=torch.int32),
        *(q.new_empty((batch * heads, *shape)) for shape in coarse),
    )


def attend_both_branches(
    plan: Plan, inputs: Inputs, q_sizes: Operand, gate: Operand | None, factor: float, out: Operand, kept: Kept
) -> None:
    """Fill `out`, `kept` and the inputs' selection, which is the kept one."""
    q, k, v = map(with_contiguous_rows, inputs[:3])  # once for both
    inputs = inputs._replace(q=q, k=k, v=v)
    attend_coarsely(plan, inputs, q_sizes, Coarse(*kept[3:]))
    attend(plan, inputs, kept.lse, kept.sparse, out, Mix(kept.coarse, gate, factor))


def needs_gradients(call: Any) -> bool:
    return torch.is_grad_enabled() and any(
        x is not None and x.requires_grad for x in (call.q, call.k, call.v, call.gate)
    )


def keep(ctx: Any, call: Sequence[Any], tensors: int, kept: Sequence[Tensor]) -> None:
    """Save a checked call, which begins with so many tensors, and what it kept."""
    ctx.save_for_backward(*call[:tensors], *kept)
    ctx.options = call[tensors:]
    # Or autograd would fill a gradient with zeros for each that an op returns, one of them as large as q.
    ctx.set_materialize_grads(False)


def for_each_input(ctx: Any, gradients: Sequence[Tensor]) -> tuple[Tensor | None, ...]:
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))
