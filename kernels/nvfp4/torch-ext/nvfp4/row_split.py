"""FastVideo's wrapper of `mm_fp4`, which may multiply a tall matrix in chunks of rows.

Upstream splits to avoid a slow cuDNN plan. No path here has one, so splitting gains nothing, and stays opt-in.
"""

import os
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import UnsupportedTypeError, checked_flag
from .layouts import TILE_ROWS, round_up, row_chunks
from .operands import check_option, checked_factors, factor_tensor
from .product.api import mm_fp4

_POLICY_VARIABLE = "FASTVIDEO_NVFP4_MM_ROW_SPLIT"
_LEAST_SPLIT_ROWS = 16384
_PARTS_BY_DEPTH_AND_COLUMNS = {(14336, 5376): 2}
_TIMED_PARTS = (1, 2, 4)
_DEFAULT_OPTIONS: dict[str, Any] = {"block_size": 16, "use_8x4_sf_layout": False, "backend": "auto", "use_nvfp4": True}

_fastest_parts: dict[tuple[object, ...], int] = {}

torch.library.define(
    add_op_namespace_prefix("mm_fp4"),
    "(Tensor a, Tensor b, Tensor a_descale, Tensor b_descale, Tensor? alpha, ScalarType out_dtype, Tensor(a!)? out,"
    " int block_size, bool use_8x4_sf_layout, str backend, bool use_nvfp4) -> Tensor",
)
# An opaque op may not return its argument, so this one is traced through.
torch.library.impl(add_op_namespace_prefix("mm_fp4"), "CompositeImplicitAutograd", mm_fp4)


def _register_ops_once() -> None:
    """Upstream's callers call this before they use `ops.mm_fp4`, which here exists from import on."""


def _policy() -> str:
    policy = os.environ.get(_POLICY_VARIABLE) or "off"
    check_option(_POLICY_VARIABLE, policy, ("off", "table", "auto"))
    return policy


def _checked_for_op(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, alpha: Tensor | float | None
) -> Tensor | None:
    """The op takes only tensors, and checks the rest itself. Returns `alpha` as one."""
    for name, operand in ("a", a), ("b", b), ("a_scale", a_scale), ("b_scale", b_scale):
        if not isinstance(operand, Tensor):
            raise TypeError(f"{name} must be a tensor, got {type(operand).__name__}")
    if alpha is None or isinstance(alpha, Tensor):
        return alpha
    return factor_tensor(checked_factors("alpha", alpha, a.device), a.device)


def _checked_options(
    block_size: int, use_8x4_sf_layout: bool, backend: str, use_nvfp4: bool
) -> tuple[int, bool, str, bool]:
    """The op's own refusal of a flag would be a `RuntimeError`."""
    return (
        block_size,
        checked_flag("use_8x4_sf_layout", use_8x4_sf_layout),
        backend,
        checked_flag("use_nvfp4", use_nvfp4),
    )


def _product(*arguments: Any) -> Tensor:
    """`ops.mm_fp4`, whose errors would name the scales as FlashInfer does."""
    try:
        return ops.mm_fp4(*arguments)
    except ValueError as error:
        raise type(error)(str(error).replace("_descale", "_scale")) from None


def _mm_fp4(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, alpha: Tensor | float | None, out_dtype: torch.dtype,
    out: Tensor | None, **kwargs: Any,
) -> Tensor:  # fmt: skip
    """`mm_fp4`, split by rows if the backend is "cudnn", `a` is tall and FASTVIDEO_NVFP4_MM_ROW_SPLIT opts in."""
    if unknown := [name for name in kwargs if name not in _DEFAULT_OPTIONS]:
        raise UnsupportedTypeError(f"_mm_fp4 got unexpected keyword arguments {unknown}")
    given = {**_DEFAULT_OPTIONS, **kwargs}
    options = _checked_options(**given)
    alpha = _checked_for_op(a, b, a_scale, b_scale, alpha)
    _register_ops_once()
    may_split = out is None and given["backend"] == "cudnn" and not torch.compiler.is_compiling()
    if may_split and a.shape[0] >= _LEAST_SPLIT_ROWS and _policy() != "off":
        return _mm_fp4_row_split(a, b, a_scale, b_scale, alpha, out_dtype, *options)
    return _product(a, b, a_scale, b_scale, alpha, out_dtype, out, *options)


def _mm_fp4_row_chunks(a: Tensor, a_scale: Tensor, parts: int) -> list[tuple[Tensor, Tensor]]:
    """Views of up to `parts` chunks of rows, with their 128x4 scales. Each starts at a multiple of 128."""
    if not isinstance(parts, int) or parts < 1:
        raise ValueError(f"parts must be a positive integer, got {parts!r}")
    return [(a[rows], a_scale[rows.start : round_up(rows.stop, TILE_ROWS)]) for rows in row_chunks(len(a), parts)]


def _mm_fp4_chunked(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, alpha: Tensor | None, out_dtype: torch.dtype,
    block_size: int, use_8x4_sf_layout: bool, backend: str, use_nvfp4: bool, parts: int,
) -> Tensor:  # fmt: skip
    """The products of `_mm_fp4_row_chunks`, concatenated."""
    alpha = _checked_for_op(a, b, a_scale, b_scale, alpha)
    chunks = [] if parts == 1 else _mm_fp4_row_chunks(a, a_scale, parts)
    options = (out_dtype, None, *_checked_options(block_size, use_8x4_sf_layout, backend, use_nvfp4))
    if len(chunks) <= 1:
        return _product(a, b, a_scale, b_scale, alpha, *options)
    padded_rows = round_up(len(a), 8 if use_8x4_sf_layout else TILE_ROWS)
    if a_scale.dim() != 2 or len(a_scale) < padded_rows:
        raise ValueError(f"a_scale must be 2-D with at least {padded_rows} rows to be split, got {list(a_scale.shape)}")
    return torch.cat([_product(rows, b, scales, b_scale, alpha, *options) for rows, scales in chunks])


def _mm_fp4_row_split(
    a: Tensor, b: Tensor, a_scale: Tensor, b_scale: Tensor, alpha: Tensor | None, out_dtype: torch.dtype,
    block_size: int, use_8x4_sf_layout: bool, backend: str, use_nvfp4: bool,
) -> Tensor:  # fmt: skip
    """`_mm_fp4_chunked`, in as many parts as FASTVIDEO_NVFP4_MM_ROW_SPLIT chooses."""
    options = _checked_options(block_size, use_8x4_sf_layout, backend, use_nvfp4)

    def in_parts(parts: int) -> Tensor:
        return _mm_fp4_chunked(a, b, a_scale, b_scale, alpha, out_dtype, *options, parts)

    has_scale_rows = not use_8x4_sf_layout and a_scale.dim() == 2 and len(a_scale) >= len(a)
    policy = _policy() if has_scale_rows else "off"
    if policy == "off":
        return in_parts(1)
    if policy == "table":
        return in_parts(_PARTS_BY_DEPTH_AND_COLUMNS.get((2 * a.shape[-1], b.shape[-1]), 1))
    key = (a.shape, b.shape, out_dtype, a.device)
    # Timing synchronises, which a CUDA graph cannot record.
    if key not in _fastest_parts and not (a.is_cuda and torch.cuda.is_current_stream_capturing()):
        _fastest_parts[key] = min(_TIMED_PARTS, key=lambda parts: _seconds(lambda: in_parts(parts), a.device))
    return in_parts(_fastest_parts.get(key, 1))


def _seconds(call: Callable[[], Tensor], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    call()  # may compile
    synchronize(device)
    start = time.perf_counter()
    call()
    synchronize(device)
    return time.perf_counter() - start
