"""The whole operator's gradients, for tokens in raster order.

The forward pass keeps no tiled copy of its inputs. They are tiled again here, a group of heads at a time, and each
tiled gradient overwrites its own input.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan, cdiv
from ..rows import as_bhsd
from ..scratch import bytes_of, overlaid
from ..selection.op import Selection
from ..sparse.prepare import Prepared
from ..sparse.slabs import plans_layout
from ..sparse.steps import Inputs, Mix, Room, attend_backward, new_prepared, new_room, prepare
from ..tiling.grid import Tiling
from ..tiling.op import tile, tile_sizes, untile
from .branches import KEPT_SCHEMA, Kept, for_each_input
from .coarse import Coarse
from .coarse_gradients import slot_gradients

TILING_SCHEMA = "SymInt frames, SymInt height, SymInt width, int tile_frames, int tile_height, int tile_width"

# A group's scratch may take twice q's memory, or this much. Smaller groups would leave the GPU idle between launches.
FREE_SCRATCH_BYTES = 128 << 20


class _Backward(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    gate: AnyTensor
    sparse: AnyTensor
    lse: AnyTensor
    indices: AnyTensor
    q_means: AnyTensor
    k_means: AnyTensor
    v_means: AnyTensor
    weights: AnyTensor
    coarse: AnyTensor
    grad: AnyTensor
    frames: int
    height: int
    width: int
    tile_frames: int
    tile_height: int
    tile_width: int
    bshd: bool
    factor: float
    wants_gate: bool


_IN_RASTER_ORDER = ("q", "k", "v", "gate", "grad")


class _Scratch(NamedTuple):
    """For the largest group. The first two are stages, which share their memory and both begin with the gradient."""

    mixing: Sequence[Operand]  # the tiled gradient, gate and gate's gradient, in the output's dtype
    attention: Sequence[Operand]  # the tiled gradient, q, k and v, in the inputs' dtype
    pooled: Sequence[Operand]  # the gradients of the coarse output, and of the means of q, k and v
    prepared: Prepared
    room: Room


def tiling_of(call: Any) -> Tiling:
    extents = (call.frames, call.height, call.width, call.tile_frames, call.tile_height, call.tile_width)
    plain: Any = tuple(extent if isinstance(extent, torch.SymInt) else int(extent) for extent in extents)  # not NumPy's
    return Tiling(plain[:3], plain[3:])


@once_differentiable
def differentiate(ctx: Any, grad: Tensor | None, *_: None) -> tuple[Tensor | None, ...]:
    if grad is None:
        return for_each_input(ctx, ())
    *layout, _topk, factor = ctx.options
    call = _Backward._make((*ctx.saved_tensors, grad, *layout, factor, ctx.needs_input_grad[3]))
    return for_each_input(ctx, _BACKWARD(call))


torch.library.define(
    add_op_namespace_prefix("raster_backward"),
    f"(Tensor q, Tensor k, Tensor v, Tensor? gate, {KEPT_SCHEMA}, Tensor grad, {TILING_SCHEMA}, bool bshd,"
    " float factor, bool wants_gate) -> Tensor[]",
)


@torch.library.register_fake(add_op_namespace_prefix("raster_backward"))
def _new_gradients(*call: Any) -> list[AnyTensor]:
    return [x.new_empty(x.shape) for x in call[: 4 if _Backward(*call).wants_gate else 3]]


def _plan(plan: Plan, call: _Backward) -> list[Operand]:
    tiling, gradients, heads = tiling_of(call), _new_gradients(*call), call.sparse.shape[1]
    if heads:
        call = call._replace(**{name: as_bhsd(getattr(call, name), call.bshd) for name in _IN_RASTER_ORDER})
        by_head = [as_bhsd(gradient, call.bshd) for gradient in gradients]
        sizes = tile_sizes(plan, tiling)
        group, most_plan_bytes = _choose_group(call, tiling)
        scratch = _new_scratch(plan, call, _kept_of(call, 0, group), sizes, most_plan_bytes)
        for first in range(0, heads, group):
            _differentiate_group(plan, call, first, _kept_of(call, first, group), sizes, scratch, by_head)
    return gradients


def _choose_group(call: _Backward, tiling: Tiling) -> tuple[int, int | None]:
    """The heads in a group; and a bound on its plans, if even one head is too many."""
    _, heads, slots, dim = call.sparse.shape
    tiled, plans = slots * dim * call.q.element_size(), bytes_of(plans_layout(tiling.tiles, tiling.block, tiling.tiles))
    fitting = max(2 * call.q.numel() * call.q.element_size(), FREE_SCRATCH_BYTES) // (4 * tiled + plans)
    return (cdiv(heads, cdiv(heads, fitting)), None) if fitting else (1, tiled // 2)


def _kept_of(call: _Backward, first: int, group: int) -> Kept:
    kept, heads = Kept(*(getattr(call, name) for name in Kept._fields)), slice(first, first + group)
    return Kept(*(x[:, heads] for x in kept[:3]), *(x[heads] for x in kept[3:]))


def _new_scratch(plan: Plan, call: _Backward, kept: Kept, sizes: Operand, most_plan_bytes: int | None) -> _Scratch:
    dtype, shape = call.q.dtype, kept.sparse.shape
    wide, narrow = (shape, call.grad.dtype), (shape, dtype)
    mixing, attention = overlaid(plan, dtype, [wide] * 3, [narrow] * 4)
    pooled = [kept.coarse.new_empty(kept.coarse.shape) for _ in range(4)]
    _, q, k, v = attention
    inputs = Inputs(q, k, v, Selection(kept.indices, None), sizes, tiling_of(call).block)
    return _Scratch(mixing, attention, pooled, new_prepared(kept.lse), new_room(plan, inputs, most_plan_bytes))


def _differentiate_group(
    plan: Plan, call: _Backward, first: int, kept: Kept, sizes: Operand, scratch: _Scratch, gradients: Sequence[Operand]
) -> None:
    tiling, heads = tiling_of(call), kept.sparse.shape[1]
    wide_grad, gate, dgate, grad, q, k, v = (x[:, :heads] for x in (*scratch.mixing, *scratch.attention))
    coarse_gradient, *pooled = (x[:heads] for x in scratch.pooled)

    tile(plan, tiling, call.grad, wide_grad, first)
    if call.gate is not None:
        tile(plan, tiling, call.gate, gate, first)
    mix = Mix(kept.coarse, None if call.gate is None else gate, call.factor)
    mix_gradient = Mix(coarse_gradient, dgate if call.wants_gate else None)
    prepare(plan, wide_grad, kept.sparse, kept.lse, tiling.block, scratch.prepared, mix, mix_gradient)
    if call.wants_gate:
        untile(plan, tiling, gradients[3], dgate, first)
    slot_gradients(plan, Coarse(*kept[3:]), coarse_gradient, sizes, sizes, pooled)

    if grad.dtype != wide_grad.dtype:
        tile(plan, tiling, call.grad, grad, first)
    for raster, tiled in zip(call[:3], (q, k, v), strict=True):
        tile(plan, tiling, raster, tiled, first)
    inputs = Inputs(q, k, v, Selection(kept.indices, None), sizes, tiling.block)
    attend_backward(plan, inputs, grad, scratch.prepared, scratch.room, (q, None, None), pooled)
    untile(plan, tiling, gradients[0], q, first)
    tile(plan, tiling, call.q, q, first)
    attend_backward(plan, inputs, grad, scratch.prepared, scratch.room, (None, k, v), pooled)
    untile(plan, tiling, gradients[1], k, first)
    untile(plan, tiling, gradients[2], v, first)


_BACKWARD = Operation(_Backward, _plan, lambda call: ops.raster_backward.default(*call))
torch.library.impl(add_op_namespace_prefix("raster_backward"), "default", lambda *call: _BACKWARD.run(_Backward(*call)))
