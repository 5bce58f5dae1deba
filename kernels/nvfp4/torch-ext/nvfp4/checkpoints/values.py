"""Checks of stored values. They wait for the device, so they are for loading only."""

import math

import torch
from torch import Tensor

_NAN_SCALE = 0x7F  # and the bytes above it have the sign set


def check_block_scales(key: str, scales: Tensor) -> None:
    """`scales` are bytes, without their padding."""
    if scales.numel() and (worst := int(scales.amax())) >= _NAN_SCALE:
        kind = "NaN" if worst & _NAN_SCALE == _NAN_SCALE else "negative"
        raise ValueError(f"{key} holds the byte 0x{worst:02X}, a block scale that is {kind}")


def unsound_experts(*stacks: tuple[Tensor, Tensor, Tensor]) -> list[int]:
    """The indexes of those that would fail the checks here, from stacked codes, scales and alphas, with one wait."""
    if stacks[0][0].is_meta:
        return []
    sound = [(scales.amax((1, 2)) < _NAN_SCALE) & _is_positive(alpha).all(1) for _, scales, alpha in stacks]
    return [index for index, is_sound in enumerate(torch.stack(sound).all(0).tolist()) if not is_sound]


def _is_positive(factors: Tensor) -> Tensor:
    return (factors > 0) & (factors < math.inf)


def check_positive(key: str, factors: Tensor) -> None:
    faults = factors[~_is_positive(factors)]
    if faults.numel():
        raise ValueError(f"{key} must be positive and finite, got {faults[0].item()}")


def check_bias(key: str, bias: Tensor) -> None:
    """Minus infinity passes: it is how an output head masks a token."""
    faults = bias[~(bias < math.inf)]
    if faults.numel():
        raise ValueError(f"{key} must be finite, got {faults[0].item()}")
