"""Scales, as numbers or as tensors of one element. No tensor on a GPU is read by the host."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import AnyTensor, Operand, Plan, Scalar, check_number, is_tensor
from ..limits import FLOATS

# The kernels multiply a scale or a cap by up to 2**6, for the temperature and the change of base, in float32.
_LARGEST_FACTOR = 2.0**120


def checked_scale(name: str, scale: Any, device: torch.device) -> tuple[Any, AnyTensor]:
    """As a number and a tensor, whose product it is. The number is 1, or the tensor None."""
    if not is_tensor(scale):
        check_number(name, scale)
        return as_float(scale), None
    if not scale.dtype.is_floating_point:
        raise TypeError(f"{name} must be a number or a floating-point tensor, got {scale.dtype}")
    if scale.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(scale.shape)}")
    if scale.device != device and scale.device.type != "cpu":
        raise ValueError(f"{name} must be on q's device, {device}, or on the CPU, got {scale.device}")
    # A traced graph must not hand FP8 to an op. A plan widens it later, once it is on the GPU.
    return 1.0, _widened(scale.detach()) if isinstance(scale, Tensor) else scale


def _widened(scale: AnyTensor) -> AnyTensor:
    return scale if scale.dtype in (*FLOATS, torch.float64) else scale.to(dtype=torch.float32)


def as_float(number: Any) -> Any:
    return number if isinstance(number, Scalar) else float(number)


def check_range(name: str, value: float) -> None:
    if not -_LARGEST_FACTOR <= value <= _LARGEST_FACTOR:
        raise ValueError(f"{name} must be at most 2**120 in magnitude, got {value}")


def check_cap(logit_cap: float, scale: float, name: str = "logit_cap") -> None:
    check_range(name, logit_cap)
    largest_scale = logit_cap * _LARGEST_FACTOR
    if largest_scale < 1 or not -largest_scale <= scale <= largest_scale:
        raise ValueError(f"{name} is too small to divide a scale of {scale} by in float32, got {logit_cap}")


def on_device(plan: Plan, name: str, scale: Operand | None) -> Operand | None:
    """In a place and a dtype that the kernels can read."""
    if scale is None:
        return None
    if scale.device != plan.torch_device:
        copy = plan.empty(scale.shape, scale.dtype)
        plan.call(_send, name, copy, scale)
        scale = copy
    return _widened(scale)


def _send(name: str, copy: Tensor, scale: Tensor) -> None:
    """A graph can read pinned memory at each replay. An eager copy could come after the host's next write to it."""
    if torch.cuda.is_current_stream_capturing() and scale.is_pinned():
        copy.copy_(scale.detach(), non_blocking=True)
    else:
        value = scale.item()
        check_number(name, value)
        copy.fill_(value)
