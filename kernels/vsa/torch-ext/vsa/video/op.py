"""The checks, plan and registered ops of the whole operator on tiled tokens."""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operation, Plan, check_integer
from ..operands import Blocks, checked_blocks, checked_gate, checked_sizes
from ..rows import as_bhsd
from ..selection.op import Selection
from ..sparse.steps import Inputs
from .branches import KEPT_SCHEMA, Kept, attend_both_branches, keep, needs_gradients, new_kept, new_output
from .gradients import differentiate


class Video(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    gate: AnyTensor
    sizes: AnyTensor
    q_sizes: AnyTensor
    topk: int
    block: int
    bshd: bool
    factor: float = 1.0  # a gate that was a number, once the call is checked


_TENSORS = Video._fields.index("topk")


def _checked(call: Video) -> Video:
    q, k, v, gate, sizes, q_sizes, topk, block, bshd, factor = call
    blocks = checked_blocks(q, k, v, block, bshd)
    check_integer("topk", topk, 0)
    gate, factor = checked_gate("compress_attn_weight", gate, factor, q)
    sizes = checked_sizes("variable_block_sizes", sizes, blocks.keys, q.device)
    q_sizes = checked_sizes("q_variable_block_sizes", q_sizes, blocks.queries, q.device)
    return Video(q, k, v, gate, sizes, q_sizes, min(topk, blocks.keys), block, bshd, factor)


def _new_kept(call: Video, trains: bool) -> Kept:
    batch, heads, _, _ = as_bhsd(call.q, call.bshd).shape
    blocks = Blocks(batch, heads, call.q_sizes.shape[0], call.sizes.shape[0])
    return new_kept(call.q, blocks, call.block, call.topk, trains)


def _plan(plan: Plan, call: Video, trains: bool) -> Any:
    """The output; in training, followed by what is kept and the checked call."""
    call = _checked(call)
    call = call._replace(topk=int(call.topk))
    out, kept = new_output(*call), _new_kept(call, trains)
    q, k, v, gate, mixed = (as_bhsd(x, call.bshd) for x in (*call[:4], out))
    inputs = Inputs(q, k, v, Selection(kept.indices, None), call.sizes, call.block)
    attend_both_branches(plan, inputs, call.q_sizes, gate, call.factor, mixed, kept)
    return (out, *kept, call) if trains else out


def _trace(call: Video) -> Tensor:
    call = _checked(call)
    return ops.video_training.default(*call)[0] if needs_gradients(call) else ops.video.default(*call)


def _trace_training(call: Video) -> tuple[Any, ...]:
    call = _checked(call)
    return *ops.video_training.default(*call), call


class VideoSparseAttention(torch.autograd.Function):
    """For eager calls. It costs less than the registered op, whose outputs must include all that is kept."""

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, gate: Any, call: Video) -> Tensor:
        """Autograd looks at each argument, so only those with gradients stand outside the call."""
        out, *kept, checked = _TRAINING.run(call, is_eager=True)
        keep(ctx, checked, _TENSORS, kept)
        return out

    backward: Any = staticmethod(differentiate)


# `Function.apply` adds only what `torch.func` needs, and an operation gives such calls to the registered op.
_apply = super(torch.autograd.Function, VideoSparseAttention).apply  # type: ignore[misc]

VIDEO = Operation(Video, partial(_plan, trains=False), _trace, differentiate=lambda call: _apply(*call[:4], call))
_TRAINING = Operation(
    Video, partial(_plan, trains=True), _trace_training, differentiate=lambda call: (_apply(*call[:4], call),)
)


def attend(call: Video) -> Tensor:
    """A plan for training recognises the usual call that needs gradients sooner than `VIDEO`, with no plan, could."""
    if torch.is_grad_enabled() and getattr(call.q, "requires_grad", False):
        return _TRAINING(call)[0]
    return VIDEO(call)


_CALL = (
    "Tensor q, Tensor k, Tensor v, Tensor? gate, Tensor sizes, Tensor q_sizes, SymInt topk, int block, bool bshd,"
    " float factor"
)
torch.library.define(add_op_namespace_prefix("video"), f"({_CALL}) -> Tensor")
torch.library.impl(add_op_namespace_prefix("video"), "default", lambda *call: VIDEO.run(Video(*call)))
torch.library.register_fake(add_op_namespace_prefix("video"), new_output)

torch.library.define(add_op_namespace_prefix("video_training"), f"({_CALL}) -> (Tensor out, {KEPT_SCHEMA})")
torch.library.impl(add_op_namespace_prefix("video_training"), "default", lambda *call: _TRAINING.run(Video(*call))[:-1])


@torch.library.register_fake(add_op_namespace_prefix("video_training"))
def _fake_training(*call: Any) -> tuple[Tensor, ...]:
    return new_output(*call), *_new_kept(Video(*call), trains=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    keep(ctx, inputs, _TENSORS, output[1:])
    ctx.mark_non_differentiable(*output[1:])


torch.library.register_autograd(add_op_namespace_prefix("video_training"), differentiate, setup_context=_save)
