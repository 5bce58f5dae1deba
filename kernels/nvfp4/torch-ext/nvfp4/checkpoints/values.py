"""Checks of stored values. They wait for the device, so they are for loading only."""

import math

from torch import Tensor

_NAN_SCALE = 0x7F  # and the bytes above it have the sign set


def check_block_scales(key: str, scales: Tensor) -> None:
    """`scales` are bytes, without their padding."""
    if scales.numel() and (worst := int(scales.amax())) >= _NAN_SCALE:
        kind = "NaN" if worst & _NAN_SCALE == _NAN_SCALE else "negative"
        raise ValueError(f"{key} holds the byte 0x{worst:02X}, a block scale that is {kind}")


def check_positive(key: str, factors: Tensor) -> None:
    faults = factors[~((factors > 0) & (factors < math.inf))]
    if faults.numel():
        raise ValueError(f"{key} must be positive and finite, got {faults[0].item()}")


def check_bias(key: str, bias: Tensor) -> None:
    """Minus infinity passes: it is how an output head masks a token."""
    faults = bias[~(bias < math.inf)]
    if faults.numel():
        raise ValueError(f"{key} must be finite, got {faults[0].item()}")
