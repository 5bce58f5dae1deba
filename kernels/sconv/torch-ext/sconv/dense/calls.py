"""The calls on dense batches, with their checks and outputs. Only a registered op's body gives them an output."""

from typing import NamedTuple

import torch

from .._runtime import AnyTensor, Operand, check_strided
from ..operands import FLOATS, INDICES, check_activation, check_weight, checked_count


class Convolve(NamedTuple):
    x: AnyTensor
    weight: AnyTensor
    bias: AnyTensor
    labels: AnyTensor
    history: AnyTensor
    activation: str | None
    dilation: int
    y: AnyTensor = None


class Differentiate(NamedTuple):
    """A checked `Convolve`, with the gradient of its result."""

    x: AnyTensor
    weight: AnyTensor
    bias: AnyTensor
    labels: AnyTensor
    history: AnyTensor
    activation: str | None
    dilation: int
    grad: AnyTensor
    x_grad: AnyTensor = None
    sums: AnyTensor = None  # float32 [W + 1, D]: the gradients of each tap, then of the bias
    history_grad: AnyTensor = None


class Step(NamedTuple):
    x: AnyTensor
    state: AnyTensor
    weight: AnyTensor
    bias: AnyTensor
    activation: str | None
    seen: AnyTensor
    slots: AnyTensor
    y: AnyTensor = None


def checked_convolve(call: Convolve) -> Convolve:
    x, weight, bias, labels, history, activation, dilation, y = call
    _check_operands(call)
    dilation = checked_count("dilation", dilation, least=1)
    if labels is not None:
        check_strided("seq_idx", labels, (x.shape[0], x.shape[2]), INDICES, x.device)
    call = Convolve(x, weight, bias, labels, history, activation, dilation, y)
    if history is not None:
        check_strided("initial_states", history, states_shape(call), FLOATS, x.device)
    return call


def states_shape(call: Convolve) -> tuple[int, int, int]:
    """Of all the inputs before a token that it can see."""
    return call.x.shape[0], call.x.shape[1], (call.weight.shape[1] - 1) * call.dilation


def checked_step(call: Step) -> Step:
    x, state, weight, bias, activation, seen, slots, y = call
    _check_operands(call)
    batch, channels, _ = x.shape
    check_strided("conv_state", state, (batch if slots is None else "slots", channels, "S"), FLOATS, x.device)
    if seen is not None:
        check_strided("cache_seqlens", seen, (batch,), INDICES, x.device)
    if slots is not None:
        check_strided("conv_state_indices", slots, (batch,), INDICES, x.device)
    if state.shape[2] < weight.shape[1] - 1:
        raise ValueError(f"conv_state must keep at least {weight.shape[1] - 1} inputs, got shape {list(state.shape)}")
    return Step(x, state, weight, bias, activation, seen, slots, empty_like(x) if y is None else y)


def _check_operands(call: Convolve | Step) -> None:
    check_strided("hidden_states", call.x, ("B", "D", "L"), FLOATS)
    channels, device = call.x.shape[1], call.x.device
    check_weight(call.weight, channels, FLOATS, device)
    if call.bias is not None:
        check_strided("bias", call.bias, (channels,), FLOATS, device)
    check_activation(call.activation)


def empty_like(x: AnyTensor, dtype: torch.dtype | None = None) -> AnyTensor:
    """With its dimensions in the same order in memory. One that is only broadcast keeps its place."""
    if not isinstance(x, Operand):
        return torch.empty_like(x, dtype=dtype)
    stepped = [dim for dim in range(x.ndim) if x.stride(dim)]
    outermost_first = iter(sorted(stepped, key=x.stride, reverse=True))
    order = [next(outermost_first) if dim in stepped else dim for dim in range(x.ndim)]
    return x.buffer.plan.empty(x.shape, dtype or x.dtype, order=order)


def empty_gradients(x: AnyTensor, weight: AnyTensor, history: AnyTensor) -> list[AnyTensor]:
    """The last fields of `Differentiate`."""
    sums = weight.new_empty((weight.shape[1] + 1, weight.shape[0]), dtype=torch.float32)
    return [empty_like(x), sums] if history is None else [empty_like(x), sums, empty_like(history)]
