"""Checks of packed operands and options. They raise ValueError for a wrong dtype too, as FlashInfer does."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ._runtime import AnyTensor, Scalar, UnsupportedError, check_number, check_strided, checked_flag, is_tensor
from .layouts import BLOCK, SfLayout, scale_shape

HALVES = (torch.bfloat16, torch.float16)
FLOATS = (*HALVES, torch.float32, torch.float64)
CODE_DTYPES = (torch.uint8, torch.float4_e2m1fn_x2)
SCALE_DTYPES = (torch.uint8, torch.float8_e4m3fn)

_FLOAT32_LEAST = 2.0**-149
_FLOAT32_MAX = torch.finfo(torch.float32).max


def check_dtype(
    name: str, tensor: AnyTensor, dtypes: Sequence[torch.dtype], lacking: Sequence[torch.dtype] = ()
) -> None:
    if not is_tensor(tensor):
        raise TypeError(f"{name} must be a tensor, got {type(tensor).__name__}")
    if tensor.dtype not in dtypes:
        error = UnsupportedError if tensor.dtype in lacking else ValueError
        raise error(f"{name} must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")


def check_option(
    name: str, value: object, allowed: Sequence[object], reason: str = "", lacking: Sequence[object] = ()
) -> None:
    """`lacking` lists the other values that FlashInfer may take."""
    # Comparing a tensor of several elements would raise, and name nothing.
    is_many = isinstance(value, Tensor) and value.numel() != 1
    if is_many or value not in allowed:
        error = UnsupportedError if not is_many and value in lacking else ValueError
        raise error(f"{name} must be {' or '.join(map(repr, allowed))}, got {value!r}{reason and ': '}{reason}")


def check_backend(backend: object, known: Sequence[str], reason: str = "") -> None:
    """FlashInfer keeps adding backends, and some want their operands in another layout."""
    check_option("backend", backend, known, reason, lacking=(backend,) if isinstance(backend, str) else ())


def require_flag(name: str, value: object, wanted: bool, reason: str) -> None:
    if checked_flag(name, value) != wanted:
        raise UnsupportedError(f"{name} must be {wanted}, got {value!r}: {reason}")


def check_block_size(name: str, size: int) -> None:
    check_option(name, size, (BLOCK,), "other sizes are other formats, such as MXFP4", lacking=(32,))


def check_depth(name: str, depth: int) -> None:
    if depth % BLOCK:
        raise ValueError(f"{name} must have a multiple of {BLOCK} elements along K, got {depth}")


def as_bytes(tensor: AnyTensor) -> AnyTensor:
    return tensor if tensor.dtype == torch.uint8 else tensor.view(torch.uint8)


def with_adjacent_columns(matrix: AnyTensor) -> AnyTensor:
    return matrix if matrix.stride(-1) == 1 else matrix.contiguous()


def as_rows(x: AnyTensor) -> AnyTensor:
    """[..., K] as a matrix, which is a copy only where it must be."""
    return with_adjacent_columns(x if x.ndim == 2 else x.reshape(math.prod(x.shape[:-1]), x.shape[-1]))


def checked_codes(
    name: str, codes: AnyTensor, shape: Sequence[int | str], device: torch.device | None = None
) -> AnyTensor:
    check_dtype(name, codes, CODE_DTYPES)
    check_strided(name, codes, shape, CODE_DTYPES, device)
    return as_bytes(codes)


def checked_scales(name: str, scales: AnyTensor, rows: int, depth: int, layout: int, device: torch.device) -> AnyTensor:
    """The flat bytes. A tiled layout's shape only wraps its storage, which may go on for more rows."""
    check_dtype(name, scales, SCALE_DTYPES)
    if scales.device != device:
        raise ValueError(f"{name} must be on {device}, got {scales.device}")
    given, is_tiled = list(scales.shape), layout != SfLayout.layout_linear
    scales = as_bytes(scales)
    if is_tiled and not scales.is_contiguous():
        if scales.ndim != 2 or not scales.mT.is_contiguous():
            raise UnsupportedError(
                f"{name} must be contiguous, or the transpose of that, got strides {scales.stride()}"
            )
        scales = scales.mT
    padded_rows, width = scale_shape(rows, depth // BLOCK, layout)
    fits = scales.numel() == padded_rows * width
    if is_tiled and scales.numel() > padded_rows * width:
        fits = scales.ndim == 1 or scales.shape[-1] == width
    if not fits:
        error = UnsupportedError if scales.numel() > padded_rows * width else ValueError  # FlashInfer checks no size
        raise error(f"{name} must hold [{padded_rows}, {width}] scales in {SfLayout(layout).name}, got shape {given}")
    if scales.ndim == 2 and scales.shape[1] == padded_rows != width == scales.shape[0] and scales.numel():
        raise ValueError(f"{name} of shape {given} is a transposed copy, which scrambles the scales; pass the view")
    return scales.contiguous().view(-1)


def checked_factors(name: str, factors: Any, device: torch.device, count: int = 1) -> AnyTensor:
    """A global scale or an alpha, as a float, or as flat float32 on the device: one element, or `count`."""
    if not is_tensor(factors):
        check_number(name, factors)
        if not -_FLOAT32_MAX <= factors <= _FLOAT32_MAX:
            raise ValueError(f"{name} must be finite in float32, got {factors}")
        return factors if isinstance(factors, Scalar) else float(factors)
    check_dtype(name, factors, FLOATS)
    if factors.numel() != 1 and factors.numel() != count:
        wanted = "one element" if count == 1 else f"1 or {count} elements"
        raise ValueError(f"{name} must have {wanted}, got shape {list(factors.shape)}")
    return factors.detach().to(device, torch.float32).reshape(-1)


def checked_global_scale(name: str, scale: Any, device: torch.device, count: int = 1) -> AnyTensor:
    """A tensor's values are trusted, since reading them would wait for the device."""
    if not is_tensor(scale):
        check_number(name, scale)
        if not scale > 0:
            raise ValueError(f"{name} must be positive, got {scale}")
        if scale < _FLOAT32_LEAST:
            raise ValueError(f"{name} must be positive in float32, got {scale}")
    return checked_factors(name, scale, device, count)


def factor_tensor(factors: Any, device: torch.device) -> AnyTensor:
    """Checked factors as a registered op takes them."""
    if factors is None or isinstance(factors, Tensor):
        return factors
    return torch.full((1,), float(factors), dtype=torch.float32, device=device)
