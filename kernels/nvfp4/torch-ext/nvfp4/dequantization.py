"""FlashInfer's dequantiser, and its conversion of linear scales."""

import torch
from torch import Tensor

from . import _runtime
from ._ops import add_op_namespace_prefix, ops
from .layouts import Matrix, SfLayout, layout_from_flags, scale_shape
from .operands import (
    SCALE_DTYPES,
    as_bytes,
    check_block_size,
    check_depth,
    check_dtype,
    check_option,
    checked_codes,
    checked_factors,
    checked_scales,
    with_adjacent_columns,
)
from .shared.decoder import decode
from .shared.scales import interleave


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | float | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> Tensor:
    """Codes [R, K / 2] and their scales to float32 [R, K].

    `global_scale_tensor` multiplies the values, so it is the reciprocal of the quantiser's global scale. It has one
    element, or one for each row.
    """
    check_block_size("sf_vec_size", sf_vec_size)
    check_option("ufp8_type", ufp8_type, (1,), "only e4m3 scales are supported")
    layout = layout_from_flags(is_sf_swizzled_layout, is_sf_8x4_layout)
    codes = checked_codes("e2m1_tensor", e2m1_tensor, ("R", "K / 2"))
    rows, depth = codes.shape[0], 2 * codes.shape[1]
    check_depth("e2m1_tensor", depth)
    scales = checked_scales("ufp8_scale_tensor", ufp8_scale_tensor, rows, depth, layout, codes.device)
    if global_scale_tensor is not None:
        global_scale_tensor = checked_factors("global_scale_tensor", global_scale_tensor, codes.device, rows)
    return ops.dequantize.default(codes, scales, layout, global_scale_tensor, torch.float32)


def block_scale_interleave(unswizzled_sf: Tensor) -> Tensor:
    """Linear scales [R, C] to flat uint8 in the 128x4 layout, padded with zeros. Each of [B, R, C] is padded alone."""
    check_dtype("unswizzled_sf", unswizzled_sf, SCALE_DTYPES)
    if unswizzled_sf.dim() not in (2, 3):
        raise ValueError(f"unswizzled_sf must have shape [R, C] or [B, R, C], got {list(unswizzled_sf.shape)}")
    linear = as_bytes(unswizzled_sf)
    return ops.interleave.default(linear if linear.dim() == 3 else linear[None])


nvfp4_block_scale_interleave = block_scale_interleave  # FlashInfer has both names


torch.library.define(
    add_op_namespace_prefix("dequantize"),
    "(Tensor codes, Tensor scales, int layout, Tensor? factors, ScalarType dtype) -> Tensor",
)


@torch.library.register_fake(add_op_namespace_prefix("dequantize"))
def _fake_values(codes: Tensor, scales: Tensor, layout: int, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
    return codes.new_empty((codes.shape[0], 2 * codes.shape[1]), dtype=dtype)


@torch.library.impl(add_op_namespace_prefix("dequantize"), "default")
def _dequantize(codes: Tensor, scales: Tensor, layout: int, factors: Tensor | None, dtype: torch.dtype) -> Tensor:
    _runtime.describe_device(codes.device)
    return decode(Matrix(with_adjacent_columns(codes), scales, layout), dtype, factors)


torch.library.define(add_op_namespace_prefix("interleave"), "(Tensor linear) -> Tensor")


@torch.library.register_fake(add_op_namespace_prefix("interleave"))
def _allocate_tiles(linear: Tensor) -> Tensor:
    matrices, rows, blocks = linear.shape
    padded_rows, width = scale_shape(rows, blocks, SfLayout.layout_128x4)
    return linear.new_empty(matrices * padded_rows * width)


@torch.library.impl(add_op_namespace_prefix("interleave"), "default")
def _interleave(linear: Tensor) -> Tensor:
    _runtime.describe_device(linear.device)
    tiled = _allocate_tiles(linear)
    if tiled.numel():
        interleave(linear, tiled)
    return tiled
