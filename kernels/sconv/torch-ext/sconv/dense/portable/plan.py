"""The launches of the calls on dense batches."""

from typing import Any

import torch

from ..._runtime import Operand, Plan, Strided, cdiv
from ...portable import tiles
from ...portable.launch import launch
from ...portable.taps import form_of
from ..calls import Convolve, Differentiate, Step, empty_like
from .kernels import convolve_dense, differentiate_history, differentiate_parameters
from .step import step


def build(plan: Plan, call: Convolve | Differentiate | Step) -> None:
    if isinstance(call, Convolve):
        _convolve(plan, call)
    elif isinstance(call, Differentiate):
        _differentiate(plan, call)
    else:
        _step(plan, call)


def _convolve(plan: Plan, call: Convolve) -> None:
    _launch_tiles(plan, convolve_dense, call, silu=call.activation is not None, y=Strided.of(call.y))


def _differentiate(plan: Plan, call: Differentiate) -> None:
    x, weight = call.x, call.weight
    # Summed afterwards, since atomics would not repeat bit for bit.
    partials = plan.empty((x.shape[0] * cdiv(x.shape[2], _tile(call).rows), *call.sums.shape), torch.float32)
    sum_grad = None if call.activation is None else empty_like(x, torch.float32)
    gradients = {"grad": Strided.of(call.grad), "sum_grad": Strided.of(sum_grad), "partials": partials}
    _launch_tiles(plan, differentiate_parameters, call, silu=False, **gradients)
    grad = call.grad if sum_grad is None else sum_grad
    _convolve(plan, Convolve(grad, weight, None, call.labels, None, None, -call.dilation, call.x_grad))
    if call.history is not None:
        _differentiate_history(plan, call, grad)
    plan.call(torch.sum, partials, 0, out=call.sums)


def _differentiate_history(plan: Plan, call: Differentiate, grad: Operand) -> None:
    (batch, _, kept), channels = call.history.shape, call.weight.shape[0]
    tile = tiles.step_tile(kept)
    launch(
        plan,
        differentiate_history,
        batch * tile.programs(kept, channels),
        tile.warps,
        grad=Strided.of(grad),
        weight=call.weight,
        history_grad=Strided.of(call.history_grad),
        length=grad.shape[2],
        kept=kept,
        channels=channels,
        dilation=call.dilation,
        FORM=form_of(call.weight, tile.span, silu=False),
        TOKENS=tile.rows,
        CHANNELS=tile.channels,
    )


def _tile(call: Convolve | Differentiate) -> tiles.Tile:
    return tiles.dense_tile(channels_last=call.x.stride(1) == 1)


def _launch_tiles(plan: Plan, kernel: Any, call: Convolve | Differentiate, silu: bool, **arguments: Any) -> None:
    (batch, _, length), channels, tile = call.x.shape, call.weight.shape[0], _tile(call)
    launch(
        plan,
        kernel,
        batch * tile.programs(length, channels),
        tile.warps,
        x=Strided.of(call.x),
        weight=call.weight,
        bias=Strided.of(call.bias),
        labels=Strided.of(call.labels),
        history=Strided.of(call.history),
        **arguments,
        length=length,
        channels=channels,
        dilation=call.dilation,
        FORM=form_of(call.weight, tile.span, silu),
        TOKENS=tile.rows,
        CHANNELS=tile.channels,
    )


def _step(plan: Plan, call: Step) -> None:
    (batch, _, length), channels = call.x.shape, call.weight.shape[0]
    tile = tiles.step_tile(length)
    launch(
        plan,
        step,
        batch * tile.programs(1, channels),
        tile.warps,
        x=Strided.of(call.x),
        state=Strided.of(call.state),
        seen=Strided.of(call.seen),
        slots=Strided.of(call.slots),
        weight=call.weight,
        bias=Strided.of(call.bias),
        y=Strided.of(call.y),
        length=length,
        kept=call.state.shape[2],
        channels=channels,
        FORM=form_of(call.weight, tile.span, call.activation is not None),
        TOKENS=tile.rows,
        CHANNELS=tile.channels,
    )
