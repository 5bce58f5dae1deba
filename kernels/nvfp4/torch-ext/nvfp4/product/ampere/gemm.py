"""A call of torch's own cuBLAS with alpha in the GPU's memory, which `torch.addmm` cannot give it."""

import ctypes
import functools
import os
import sys
from collections.abc import Mapping
from ctypes import byref, c_int, c_void_p
from typing import Any

import torch
from torch import Tensor

# From cublas_api.h and library_types.h.
_PLAIN, _TRANSPOSED = 0, 1
_BFLOAT16, _COMPUTE_FLOAT32, _ANY_ALGORITHM = 14, 68, -1
_SETTINGS = {"PointerMode_v2": 1, "MathMode": 16}  # factors on the device; no sums in 16 bits


@functools.cache
def library() -> ctypes.CDLL | None:
    """The one that torch has loaded, since only that knows torch's handles."""
    if sys.platform != "linux" or torch.version.cuda is None:
        return None
    try:
        return ctypes.CDLL(f"libcublas.so.{torch.version.cuda.partition('.')[0]}", os.RTLD_NOLOAD)
    except OSError:  # linked into torch
        return None


def _call(name: str, *arguments: Any) -> None:
    if status := getattr(library(), name)(*arguments):
        raise RuntimeError(f"{name} failed with cuBLAS's status {status}")


def _set(handle: c_void_p, settings: Mapping[str, int | c_int]) -> None:
    for name, value in settings.items():
        _call(f"cublasSet{name}", handle, value)


def _matrix(matrix: Tensor) -> tuple[c_void_p, int, int]:
    return c_void_p(matrix.data_ptr()), _BFLOAT16, matrix.stride(0)


def multiply_scaled(out: Tensor, x: Tensor, weights: Tensor, alpha: Tensor | float | None) -> None:
    """`out = alpha * x @ weights.T` in bfloat16, from float32 sums that are rounded once."""
    zero = torch.zeros(1, dtype=torch.float32, device=out.device)
    factor = alpha if isinstance(alpha, Tensor) else zero + (1.0 if alpha is None else alpha)
    handle = c_void_p(torch.cuda.current_blas_handle())
    before = {name: c_int() for name in _SETTINGS}
    for name, value in before.items():
        _call(f"cublasGet{name}", handle, byref(value))
    try:
        _set(handle, _SETTINGS)
        # cuBLAS's matrices go by columns, so it computes the transpose.
        sizes = _TRANSPOSED, _PLAIN, weights.shape[0], *x.shape
        terms = c_void_p(factor.data_ptr()), *_matrix(weights), *_matrix(x), c_void_p(zero.data_ptr()), *_matrix(out)
        _call("cublasGemmEx", handle, *sizes, *terms, _COMPUTE_FLOAT32, _ANY_ALGORITHM)
    finally:
        _set(handle, before)
