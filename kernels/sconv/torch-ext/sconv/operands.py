"""The argument checks that several functions share. They read shapes, dtypes and devices, never values."""

import operator
from collections.abc import Sequence
from typing import Any

import torch

from ._runtime import ANY_FLOAT, ANY_INTEGER, AnyTensor, UnsupportedError, check_strided, is_tensor
from ._runtime.sizes import Size

FLOATS = (torch.bfloat16, torch.float16, torch.float32)
INDICES = (torch.int32, torch.int64)
INTEGERS = (*INDICES, torch.int16, torch.int8, torch.uint8, torch.uint16, torch.uint32, torch.uint64)
BOOL = (torch.bool,)

LARGEST_WIDTH = 8
# Token counts and offsets are int32, and a kernel's last block may reach a little past the last token.
LARGEST_COUNT = 2**31 - 2**16


def checked_count(name: str, value: Any, least: int = 0) -> int:
    # `operator.index` would fix a size that torch.compile or a plan lets change.
    if not isinstance(value, (int, torch.SymInt, Size)):
        if is_tensor(value) or not hasattr(value, "__index__"):
            raise TypeError(f"{name} must be an integer, got {value!r}")
        value = operator.index(value)
    if not least <= value <= LARGEST_COUNT:
        raise ValueError(f"{name} must be from {least} to {LARGEST_COUNT}, got {value}")
    return value + 0  # which makes an integer of a bool


def check_input(
    name: str, tensor: Any, shape: Sequence[Any], dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    """`check_strided`, but SGLang's kernels also take any dtype of the same kind, and metadata with spare entries."""
    if dtypes[0].is_floating_point:
        return check_strided(name, tensor, shape, dtypes, device, ANY_FLOAT)
    has_length = is_tensor(tensor) and tensor.ndim == len(shape) and not isinstance(shape[0], str)
    if has_length and tensor.shape[0] > shape[0]:
        raise UnsupportedError(f"{name} must have shape [{', '.join(map(str, shape))}], got {list(tensor.shape)}")
    return check_strided(name, tensor, shape, dtypes, device, ANY_INTEGER)


def check_activation(activation: object) -> None:
    if activation is not None and activation not in ("silu", "swish"):
        raise ValueError(f"activation must be None, 'silu' or 'swish', got {activation!r}")


def check_weight(weight: AnyTensor, channels: int, dtypes: Sequence[torch.dtype], device: torch.device) -> None:
    check_input("weight", weight, (channels, "W"), dtypes, device)
    if not 2 <= weight.shape[1] <= LARGEST_WIDTH:
        raise UnsupportedError(f"weight must have a width from 2 to {LARGEST_WIDTH}, got shape {list(weight.shape)}")


def check_convolution(x: AnyTensor, weight: AnyTensor, sconv_cache: AnyTensor) -> None:
    check_input("x", x, ("T", "D"), FLOATS)
    channels, dtypes, device = x.shape[1], (x.dtype,), x.device
    check_weight(weight, channels, dtypes, device)
    check_input("sconv_cache", sconv_cache, ("slots", weight.shape[1] - 1, channels), dtypes, device)


def check_cache(sconv_cache: AnyTensor) -> None:
    """For a call without a weight to give the width."""
    check_input("sconv_cache", sconv_cache, ("slots", "W - 1", "D"), FLOATS)
    if sconv_cache.shape[1] >= LARGEST_WIDTH:
        shape = list(sconv_cache.shape)
        raise UnsupportedError(f"sconv_cache must have at most {LARGEST_WIDTH - 1} rows in a slot, got shape {shape}")


def check_cache_mask(cache_mask: AnyTensor, batch: int, device: torch.device) -> None:
    is_flat = is_tensor(cache_mask) and cache_mask.ndim == 1
    check_input("cache_mask", cache_mask, (batch,) if is_flat else (batch, 1, 1), BOOL, device)


def check_covers(
    name: str, vector: Any, batch: int, dtypes: Sequence[torch.dtype], device: torch.device | None = None
) -> None:
    """Require an entry for each sequence. Servers pass longer buffers, whose other entries are never read."""
    check_input(name, vector, ("B",), dtypes, device)
    if vector.shape[0] < batch:
        raise ValueError(f"{name} must have at least {batch} entries, got {vector.shape[0]}")
