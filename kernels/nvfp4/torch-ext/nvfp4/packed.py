"""The interface that Transformers' own NVFP4 layer expects of a Hub kernel."""

from typing import NamedTuple

import torch
from torch import Tensor

from ._runtime import check_integer, check_strided
from .checkpoints import in_linear_order
from .layouts import BLOCK, SfLayout, scale_shape
from .operands import FLOATS, check_depth, check_dtype
from .product.linear import LINEAR, Linear
from .quantization.api import nvfp4_quantize
from .quantization.global_scale import global_scale_of


class PackedWeight(NamedTuple):
    qweight: Tensor  # uint8 [n, k / 2]
    sf: Tensor  # the block scales in the 128x4 layout, four to an int32
    global_scale: Tensor  # float32 [1]
    n: int
    k: int
    sf_rowmajor: Tensor | None = None  # the same scales as uint8 [n, k / 16]; no product needs them


def swizzled_sf_shape(n: int, k: int) -> tuple[int, int]:
    """The shape of `PackedWeight.sf`."""
    check_integer("n", n, 0)
    check_integer("k", k, 0)
    check_depth("k", k)
    rows, width = scale_shape(n, k // BLOCK, SfLayout.layout_128x4)
    return rows, width // 4


def pack(weight: Tensor, device: torch.device | str | int | None = None) -> PackedWeight:
    """Quantise finite weights [n, k] on `device`, or where they are."""
    check_dtype("weight", weight, (torch.bfloat16, torch.float16, torch.float32))
    if weight.ndim != 2 or weight.numel() == 0:
        raise ValueError(f"weight must have shape [n, k], and not be empty, got {list(weight.shape)}")
    n, k = weight.shape
    check_depth("weight", k)
    weight = weight.detach().to(device).contiguous()
    global_scale = global_scale_of("weight", weight)
    codes, scales = nvfp4_quantize(weight, global_scale)
    linear = in_linear_order(scales).reshape(scales.shape)[:n, : k // BLOCK].contiguous()
    return PackedWeight(codes, scales.view(torch.int32), global_scale.view(1), n, k, linear)


def gemm(packed: PackedWeight, x: Tensor) -> Tensor:
    """`x` [..., k] times the weights' transpose, as `linear_fp4` gives it. `x` is not quantised."""
    if not isinstance(packed, PackedWeight):
        raise TypeError(f"packed must be a PackedWeight, got {type(packed).__name__}")
    codes, scales, global_scale, n, k, _ = packed
    check_strided("packed.qweight", codes, (n, k // 2), (torch.uint8,))
    check_strided("packed.sf", scales, swizzled_sf_shape(n, k), (torch.int32,), codes.device)
    check_strided("packed.global_scale", global_scale, (1,), FLOATS, codes.device)
    alpha = global_scale.float().reciprocal()
    return LINEAR(Linear(x, codes, scales.contiguous().view(torch.uint8), alpha, None, None, False))
