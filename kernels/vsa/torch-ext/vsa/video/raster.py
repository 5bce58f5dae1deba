"""The checks, plan and registered ops of the whole operator on tokens in raster order."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operation, Plan, check_number
from ..operands import Blocks, check_qkv, checked_gate
from ..rows import as_bhsd
from ..selection.op import Selection
from ..sparse.steps import Inputs
from ..tiling.grid import Tiling, Triple, count_tiles
from ..tiling.op import tile, tile_sizes, untile
from .branches import KEPT_SCHEMA, Kept, attend_both_branches, keep, needs_gradients, new_kept, new_output
from .raster_gradients import TILING_SCHEMA, differentiate, tiling_of

# In floating point (1 - 0.7) * 10 exceeds 3, and would be rounded up to 4.
_ROUNDING_SLACK = 1e-9


class Raster(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    gate: AnyTensor
    frames: int
    height: int
    width: int
    tile_frames: int
    tile_height: int
    tile_width: int
    bshd: bool
    topk: int
    factor: float = 1.0  # a gate that was a number, once the call is checked


_TENSORS = Raster._fields.index("frames")


def count_selected(sparsity: float, grid: Triple, tile: Triple) -> int:
    check_number("sparsity", sparsity)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparsity must be from 0 to 1, got {sparsity}")
    return max(math.ceil((1 - sparsity) * math.prod(count_tiles(grid, tile)) - _ROUNDING_SLACK), 1)


def _checked(call: Raster) -> Raster:
    grid, edges = (call.frames, call.height, call.width), (call.tile_frames, call.tile_height, call.tile_width)
    dimensions = ("batch", "length", "heads", "d") if call.bshd else ("batch", "heads", "length", "d")
    check_qkv(call.q, call.k, call.v, dimensions)
    for name, tokens in (("q", call.q), ("k", call.k)):
        length = tokens.shape[1 if call.bshd else 2]
        if length != math.prod(grid):
            raise ValueError(f"{name} must have the {math.prod(grid)} tokens of grid {grid}, got {length}")
    gate, factor = checked_gate("gate", call.gate, call.factor, call.q)
    return Raster(call.q, call.k, call.v, gate, *grid, *edges, call.bshd, call.topk, factor)


def _new_kept(call: Raster, tiling: Tiling, trains: bool) -> Kept:
    blocks = Blocks(1, call.q.shape[0] * call.q.shape[2 if call.bshd else 1], tiling.tiles, tiling.tiles)
    return new_kept(call.q, blocks, tiling.block, call.topk, trains)


def _plan(plan: Plan, call: Raster, trains: bool) -> Any:
    """The output; in training, followed by what is kept and the checked call."""
    call = _checked(call)
    tiling = tiling_of(call)
    out, kept, sizes = new_output(*call), _new_kept(call, tiling, trains), tile_sizes(plan, tiling)

    def tiled(x: AnyTensor) -> AnyTensor:
        tiles = x.new_empty((*kept.lse.shape, x.shape[3]))
        tile(plan, tiling, as_bhsd(x, call.bshd), tiles)
        return tiles

    q, k, v = map(tiled, call[:3])
    gate = None if call.gate is None else tiled(call.gate)
    mixed = q if gate is None else gate  # which has the output's dtype, and is not needed again
    inputs = Inputs(q, k, v, Selection(kept.indices, None), sizes, tiling.block)
    attend_both_branches(plan, inputs, sizes, gate, call.factor, mixed, kept)
    untile(plan, tiling, as_bhsd(out, call.bshd), mixed)
    return (out, *kept, call) if trains else out


def _trace(call: Raster) -> Tensor:
    call = _checked(call)
    return ops.raster_training.default(*call)[0] if needs_gradients(call) else ops.raster.default(*call)


def _trace_training(call: Raster) -> tuple[Any, ...]:
    call = _checked(call)
    return *ops.raster_training.default(*call), call


class VideoAttention(torch.autograd.Function):
    """For eager calls. It costs less than the registered op, whose outputs must include all that is kept."""

    @staticmethod
    def forward(ctx: Any, *call: Any) -> Tensor:
        out, *kept, checked = _TRAINING(Raster(*call))
        keep(ctx, checked, _TENSORS, kept)
        return out

    backward: Any = staticmethod(differentiate)


RASTER = Operation(Raster, partial(_plan, trains=False), _trace, differentiate=lambda call: VideoAttention.apply(*call))
_TRAINING = Operation(Raster, partial(_plan, trains=True), _trace_training)

_CALL = f"Tensor q, Tensor k, Tensor v, Tensor? gate, {TILING_SCHEMA}, bool bshd, SymInt topk, float factor"
torch.library.define(add_op_namespace_prefix("raster"), f"({_CALL}) -> Tensor")
torch.library.impl(add_op_namespace_prefix("raster"), "default", lambda *call: RASTER.run(Raster(*call)))
torch.library.register_fake(add_op_namespace_prefix("raster"), new_output)

torch.library.define(add_op_namespace_prefix("raster_training"), f"({_CALL}) -> (Tensor out, {KEPT_SCHEMA})")
torch.library.impl(
    add_op_namespace_prefix("raster_training"), "default", lambda *call: _TRAINING.run(Raster(*call))[:-1]
)


@torch.library.register_fake(add_op_namespace_prefix("raster_training"))
def _fake_training(*arguments: Any) -> tuple[Tensor, ...]:
    call = Raster(*arguments)
    return new_output(*call), *_new_kept(call, tiling_of(call), trains=True)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    keep(ctx, inputs, _TENSORS, output[1:])
    ctx.mark_non_differentiable(*output[1:])


torch.library.register_autograd(add_op_namespace_prefix("raster_training"), differentiate, setup_context=_save)
