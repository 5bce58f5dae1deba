"""Choosing the global scale of a matrix of weights."""

import torch
from torch import Tensor

from ..checkpoints import LARGEST_VALUE

# Weights below 2e-33 would otherwise take it, or its reciprocal, out of float32's range.
_LARGEST_GLOBAL_SCALE = 2.0**120


def global_scale_of(name: str, weight: Tensor) -> Tensor:
    """It waits for the device, to refuse a weight that is not finite and would spoil the scale of all others."""
    largest = torch.stack(weight.aminmax()).abs().max().float()  # `weight.abs()` would be a second copy
    if not weight.is_meta and not largest.isfinite():
        raise ValueError(f"{name} must be finite, but holds {largest.item()}")
    return torch.where(largest > 0, LARGEST_VALUE / largest, 1).clamp(max=_LARGEST_GLOBAL_SCALE)
