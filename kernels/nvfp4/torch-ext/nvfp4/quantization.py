"""FlashInfer's quantisers."""

import torch
from torch import Tensor

from . import _runtime
from ._ops import add_op_namespace_prefix, ops
from .layouts import BLOCK, SfLayout, layout_from_flags, scale_shape
from .operands import (
    HALVES,
    check_block_size,
    check_depth,
    check_dtype,
    check_option,
    checked_global_scale,
    with_adjacent_columns,
)
from .shared import quantizer

_INPUT_DTYPES = (*HALVES, torch.float32, torch.float8_e4m3fn)
_BACKENDS = ("cuda", "cute-dsl")


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | float,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
) -> tuple[Tensor, ...]:
    """Round `a` to NVFP4, and return uint8 `(codes, scales)`.

    Args:
        a: [..., K]. A column-major matrix is quantised as its transpose, and the results are transposed back.
        a_global_sf: the global scale, usually `2688 / a.float().abs().max()`: one element, or one for each row.
        sfLayout: how the scales are arranged.
        per_token_activation: give each row the global scale `1 / (its largest magnitude * a_global_sf)`, where
            `a_global_sf` is usually 1 / 2688. The denominators are returned as a third result, float32 [rows].
        enable_pdl, backend: hints that change nothing.
    """
    check_option("sfLayout", sfLayout, (0, 1, 2))
    check_option("do_shuffle", do_shuffle, (False,), "the shuffled layout of TensorRT-LLM is not supported")
    if expanded_idx_to_permuted_idx is not None:
        given = type(expanded_idx_to_permuted_idx).__name__
        raise ValueError(f"expanded_idx_to_permuted_idx must be None, got a {given}: permute the rows of a instead")
    check_block_size("sf_vec_size", sf_vec_size)
    check_option("backend", backend, _BACKENDS)
    return _quantize("a", a, "a_global_sf", a_global_sf, int(sfLayout), per_token=per_token_activation)


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | float | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
) -> tuple[Tensor, ...]:
    """`nvfp4_quantize`, with flags for the layout. With `is_global_scale_inversed`, pass the scale's reciprocal."""
    check_block_size("sf_vec_size", sf_vec_size)
    check_option("sf_use_ue8m0", sf_use_ue8m0, (False,), "MXFP4 is not supported")
    check_option("backend", backend, _BACKENDS)
    if global_scale is None:
        raise ValueError("global_scale is required for NVFP4, got None")
    layout = layout_from_flags(is_sf_swizzled_layout, is_sf_8x4_layout)
    return _quantize("input", input, "global_scale", global_scale, layout, inverted=is_global_scale_inversed)


def _quantize(
    name: str, x: Tensor, scale_name: str, global_scale: Tensor | float, layout: int,
    inverted: bool = False, per_token: bool = False,
) -> tuple[Tensor, ...]:  # fmt: skip
    check_dtype(name, x, _INPUT_DTYPES)
    if x.dim() == 0:
        raise ValueError(f"{name} must have shape [..., K], got []")
    column_major = x.dim() > 1 and x.stride(-2) == 1 and x.stride(-1) != 1
    x = x.detach().mT if column_major else x.detach()
    check_depth(f"{name}, which is column-major," if column_major else name, x.shape[-1])
    rows = (x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x).unsqueeze(0).flatten(0, -2)
    factors = checked_global_scale(scale_name, global_scale, x.device, 1 if per_token else rows.shape[0])
    if per_token:
        factors, inverted = ops.scale_rows.default(rows, factors), True
    codes, scales = ops.quantize.default(rows, factors, bool(inverted), layout)
    codes = codes.view(*x.shape[:-1], x.shape[-1] // 2)
    results = (codes.mT, scales.mT) if column_major else (codes, scales)
    return (*results, factors) if per_token else results


torch.library.define(
    add_op_namespace_prefix("quantize"),
    "(Tensor x, Tensor global_scale, bool inverted, int layout) -> (Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("quantize"))
def _allocate_results(x: Tensor, global_scale: Tensor, inverted: bool, layout: int) -> tuple[Tensor, Tensor]:
    rows, depth = x.shape
    codes = x.new_empty((rows, depth // 2), dtype=torch.uint8)
    return codes, codes.new_empty(scale_shape(rows, depth // BLOCK, layout))


@torch.library.impl(add_op_namespace_prefix("quantize"), "default")
def _quantize_rows(x: Tensor, global_scale: Tensor, inverted: bool, layout: int) -> tuple[Tensor, Tensor]:
    _runtime.describe_device(x.device)
    codes, scales = _allocate_results(x, global_scale, inverted, layout)
    if codes.numel():
        quantizer.quantize(with_adjacent_columns(x), global_scale, inverted, layout, codes, scales)
    return codes, scales


torch.library.define(add_op_namespace_prefix("scale_rows"), "(Tensor x, Tensor factor) -> Tensor")


@torch.library.register_fake(add_op_namespace_prefix("scale_rows"))
def _allocate_row_scales(x: Tensor, factor: Tensor) -> Tensor:
    return factor.new_empty(x.shape[0])


@torch.library.impl(add_op_namespace_prefix("scale_rows"), "default")
def _scale_rows(x: Tensor, factor: Tensor) -> Tensor:
    _runtime.describe_device(x.device)
    out = _allocate_row_scales(x, factor)
    if out.numel():
        quantizer.scale_rows(with_adjacent_columns(x), factor, out)
    return out
