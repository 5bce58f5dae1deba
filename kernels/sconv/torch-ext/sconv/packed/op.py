"""The calls of prefill and of decode. Only a registered op's body gives them `y`."""

from typing import NamedTuple

from .._runtime import AnyTensor, Paths, checked_flag
from ..operands import BOOL, INDICES, check_activation, check_cache_mask, check_convolution, check_covers, check_input
from ..writing import writing_operation


class Prefill(NamedTuple):
    x: AnyTensor
    weight: AnyTensor
    cache: AnyTensor
    cache_mask: AnyTensor
    slots: AnyTensor
    starts: AnyTensor
    owners: AnyTensor
    activation: str | None
    residual: bool
    ignores_mask: bool
    y: AnyTensor = None


class Decode(NamedTuple):
    x: AnyTensor
    weight: AnyTensor
    cache: AnyTensor
    slots: AnyTensor
    cache_mask: AnyTensor
    activation: str | None
    residual: bool
    track_mask: AnyTensor
    track_slots: AnyTensor
    y: AnyTensor = None


def _checked_prefill(call: Prefill) -> Prefill:
    x, weight, cache, cache_mask, slots, starts, owners, activation, residual, ignores_mask, y = call
    check_convolution(x, weight, cache)
    check_activation(activation)
    device, tokens = x.device, x.shape[0]
    check_input("safe_idx", slots, ("B",), INDICES, device)
    batch = slots.shape[0]
    if batch == 0 and tokens > 0:
        raise ValueError(f"safe_idx must have a sequence for the {tokens} tokens of x, got shape [0]")
    check_cache_mask(cache_mask, batch, device)
    check_input("cu", starts, (batch + 1,), INDICES, device)
    check_input("si", owners, (tokens,), INDICES, device)
    residual, ignores_mask = checked_flag("use_residual", residual), checked_flag("is_decode", ignores_mask)
    y = x.new_empty(x.shape) if y is None else y
    return Prefill(x, weight, cache, cache_mask, slots, starts, owners, activation, residual, ignores_mask, y)


def _checked_decode(call: Decode) -> Decode:
    x, weight, cache, slots, cache_mask, activation, residual, track_mask, track_slots, y = call
    check_convolution(x, weight, cache)
    check_activation(activation)
    device, batch = x.device, x.shape[0]
    check_covers("cache_indices", slots, batch, INDICES, device)
    check_cache_mask(cache_mask, batch, device)
    if track_mask is None:
        track_slots = None
    else:
        check_input("track_mask", track_mask, ("rows",), BOOL, device)
        check_input("track_indices", track_slots, ("rows",), INDICES, device)
    residual = checked_flag("use_residual", residual)
    y = x.new_empty(x.shape) if y is None else y
    return Decode(x, weight, cache, slots, cache_mask, activation, residual, track_mask, track_slots, y)


_PATHS = Paths(__package__, "portable")

PREFILL = writing_operation(
    "convolve_packed",
    "Tensor x, Tensor weight, Tensor cache, Tensor cache_mask, Tensor slots, Tensor starts, Tensor owners, "
    "str? activation, bool residual, bool ignores_mask, Tensor(a!) y",
    Prefill,
    _PATHS,
    _checked_prefill,
    growing=("x", "cache_mask", "slots", "starts", "owners", "y"),
    results=lambda call: call.y,
)
DECODE = writing_operation(
    "decode",
    "Tensor x, Tensor weight, Tensor(a!) cache, Tensor slots, Tensor cache_mask, str? activation, bool residual, "
    "Tensor? track_mask, Tensor? track_slots, Tensor(b!) y",
    Decode,
    _PATHS,
    _checked_decode,
    growing=("x", "slots", "cache_mask", "track_mask", "track_slots", "y"),
    results=lambda call: call.y,
)
