"""Checks of arguments. They take tensors and operands alike, and read no tensor's values."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from .operand import is_tensor

# For `lacking`: a Triton upstream compiles for whichever of these it is given.
ANY_FLOAT = (
    *(torch.float64, torch.float32, torch.float16, torch.bfloat16),
    *(torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz),
)
ANY_INTEGER = (torch.int64, torch.int32, torch.int16, torch.int8, torch.uint8)


class UnsupportedError(ValueError, NotImplementedError):
    """An option, format or size that the upstream may take, but this kernel does not.

    Each kernel has its own copy of this class, so a caller with an original to fall back on catches
    `NotImplementedError`.
    """


class UnsupportedTypeError(TypeError, NotImplementedError):
    """Likewise, for a dtype or a keyword."""


def check_strided(
    name: str,
    tensor: Any,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    lacking: Sequence[torch.dtype] = (),
) -> None:
    """Require a tensor, with any strides. A string in `shape` names a free size.

    `lacking` lists the dtypes that the upstream may take, even if they are not among `dtypes`.
    """
    if not is_tensor(tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        error = UnsupportedTypeError if tensor.dtype in lacking else TypeError
        raise error(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    sizes = tensor.shape
    fits = len(sizes) == len(shape)
    for size, wanted in zip(sizes, shape, strict=False):
        fits = fits and (isinstance(wanted, str) or size == wanted)
    if not fits:
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(sizes)}")
    if device is not None and tensor.device != device:
        raise ValueError(f"{name} must be on {device}, got {tensor.device}")


def check_tensor(
    name: str,
    tensor: Any,
    shape: Sequence[int | str],
    dtypes: Sequence[torch.dtype],
    device: torch.device | None = None,
    lacking: Sequence[torch.dtype] = (),
) -> None:
    """Also require a contiguous last dimension."""
    check_strided(name, tensor, shape, dtypes, device, lacking)
    if tensor.stride(-1) != 1 and tensor.shape[-1] > 1 and tensor.numel() > 0:
        raise ValueError(f"{name} must be contiguous in its last dimension, got strides {tensor.stride()}")


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a real number, got {value!r}")
    # By comparisons, which torch.compile can trace where `math.isfinite` of a dynamic float breaks the graph.
    if not -math.inf < value < math.inf:  # type: ignore[operator]
        raise ValueError(f"{name} must be finite, got {value}")


def check_integer(name: str, value: Any, least: int | None = None) -> None:
    if not isinstance(value, (int, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if least is not None and value < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")


def checked_flag(name: str, value: Any) -> bool:
    """The truth of a flag. A tensor or an array has one only if it has one element."""
    if value is True or value is False:
        return value
    # torch.compile cannot look for an attribute of a dynamic integer.
    if not isinstance(value, int) and hasattr(value, "shape") and math.prod(value.shape) != 1:
        raise TypeError(f"{name} must be True or False, got a {type(value).__name__} of shape {list(value.shape)}")
    return bool(value)
