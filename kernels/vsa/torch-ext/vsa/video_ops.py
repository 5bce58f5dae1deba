"""The registered ops of the whole operator, for arguments that have been checked."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from . import launch
from ._ops import add_op_namespace_prefix, ops
from .coarse import Coarse, attend_coarsely, slot_gradients
from .layout import as_bhsd
from .masks import fake_selection
from .selection import Selection

_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor sizes, Tensor q_sizes"
_FORWARD = f"{_OPERANDS}, SymInt topk, int block, bool bshd"
# The sparse branch's output and log-sum-exp, the selection, and the coarse branch.
_KEPT = ", ".join(["Tensor"] * (2 + len(Selection._fields) + len(Coarse._fields)))


def attend_both_branches(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, sizes: Tensor, q_sizes: Tensor,
    topk: int, block: int, bshd: bool,
) -> Tensor:  # fmt: skip
    """`topk` is at most the number of key blocks."""
    arguments = (q, k, v, gate, sizes, q_sizes, topk, block, bshd)
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k, v, gate)):
        return ops.video_training.default(*arguments)[0]
    return ops.video.default(*arguments)


torch.library.define(add_op_namespace_prefix("video"), f"({_FORWARD}) -> Tensor")
torch.library.define(add_op_namespace_prefix("video_training"), f"({_FORWARD}) -> (Tensor, {_KEPT})")


@torch.library.register_fake(add_op_namespace_prefix("video"))
def _allocate_output(q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, *_: object) -> Tensor:
    return (q if gate is None else gate).new_empty(q.shape)


@torch.library.register_fake(add_op_namespace_prefix("video_training"))
def _fake_training(
    q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, sizes: Tensor, q_sizes: Tensor,
    topk: int, block: int, bshd: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    batch, heads, length, head_size = as_bhsd(q, bshd).shape
    queries, keys = (q_sizes.shape[0], head_size), (sizes.shape[0], head_size)
    shapes = (queries, keys, keys, (queries[0], keys[0]), queries)
    coarse = Coarse(*(q.new_empty((batch, heads, *shape)) for shape in shapes))
    lse = q.new_empty((batch, heads, length), dtype=torch.float32)
    return _allocate_output(q, k, v, gate), q.new_empty(q.shape), lse, *fake_selection(coarse.q, topk), *coarse


@torch.library.impl(add_op_namespace_prefix("video"), "default")
def _infer(*arguments: Any) -> Tensor:
    return _forward(None, *arguments)[0]


@torch.library.impl(add_op_namespace_prefix("video_training"), "default")
def _train(q: Tensor, *others: Any) -> tuple[Tensor, ...]:
    sparse = q.new_empty(q.shape)
    out, *kept = _forward(sparse, q, *others)
    return out, sparse, *kept


def _forward(
    sparse: Tensor | None, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, sizes: Tensor, q_sizes: Tensor,
    topk: int, block: int, bshd: bool,
) -> tuple[Tensor, ...]:  # fmt: skip
    q_view, k_view, v_view = (as_bhsd(x, bshd) for x in (q, k, v))
    coarse, selection = attend_coarsely(q_view, k_view, v_view, sizes, q_sizes, topk, block)
    out, lse = _allocate_output(q, k, v, gate), q.new_empty(q_view.shape[:3], dtype=torch.float32)
    launch.attend(
        q_view, k_view, v_view, selection, sizes, block, lse,
        as_bhsd(sparse, bshd), as_bhsd(out, bshd), coarse.out, as_bhsd(gate, bshd),
    )  # fmt: skip
    return out, lse, *selection, *coarse


torch.library.define(
    add_op_namespace_prefix("video_backward"),
    f"(bool wants_gate, {_OPERANDS}, Tensor[] kept, Tensor grad, int block, bool bshd) -> Tensor[]",
)


@torch.library.register_fake(add_op_namespace_prefix("video_backward"))
def _allocate_gradients(
    wants_gate: bool, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, *_: object
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in (q, k, v, gate if wants_gate else None) if x is not None]


@torch.library.impl(add_op_namespace_prefix("video_backward"), "default")
def _backward(
    wants_gate: bool, q: Tensor, k: Tensor, v: Tensor, gate: Tensor | None, sizes: Tensor, q_sizes: Tensor,
    kept: list[Tensor], grad: Tensor, block: int, bshd: bool,
) -> list[Tensor]:  # fmt: skip
    sparse, lse, indices, counts = kept[:4]
    coarse = Coarse(*kept[4:])
    gradients = _allocate_gradients(wants_gate, q, k, v, gate)
    gate_gradient = as_bhsd(gradients[3], bshd) if wants_gate else None
    q, k, v, sparse, grad, dq, dk, dv = (as_bhsd(x, bshd) for x in (q, k, v, sparse, grad, *gradients[:3]))
    prepared = launch.prepare_backward(grad, sparse, lse, block, coarse.out, as_bhsd(gate, bshd), gate_gradient)
    assert prepared.coarse_gradient is not None
    pooled = slot_gradients(coarse, prepared.coarse_gradient, sizes, q_sizes)
    launch.attend_backward(q, k, v, Selection(indices, counts), sizes, block, prepared, dq, dk, dv, pooled)
    return gradients


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    *operands, _topk, ctx.block, ctx.bshd = inputs
    ctx.save_for_backward(*operands, *output[1:])
    ctx.mark_non_differentiable(*output[1:])
    # Or autograd would fill a gradient with zeros for each kept tensor, one of them as large as q.
    ctx.set_materialize_grads(False)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    gradients: list[Tensor] = []
    if grad is not None:
        saved, wants_gate = ctx.saved_tensors, ctx.needs_input_grad[3]
        gradients = ops.video_backward.default(wants_gate, *saved[:6], saved[6:], grad, ctx.block, ctx.bshd)
    return *gradients, *[None] * (len(ctx.needs_input_grad) - len(gradients))


torch.library.register_autograd(add_op_namespace_prefix("video_training"), _differentiate, setup_context=_save)
