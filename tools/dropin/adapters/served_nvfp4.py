"""An NVFP4 linear layer as vLLM and SGLang hold it for Marlin, on `linear_fp4`. Activations stay in 16 bits."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 16
# Hopper's path needs K to be a multiple of this, which a tensor-parallel shard often is not.
_DEPTH_MULTIPLE = 64


def arranged(nvfp4: ModuleType, layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A loaded layer's codes, scales and factors."""
    codes, scales = layer.weight.data, layer.weight_scale.data.view(torch.uint8)
    if missing := -2 * codes.shape[1] % _DEPTH_MULTIPLE:
        codes, scales = pad(codes, (0, missing // 2)), pad(scales, (0, missing // BLOCK))
    return codes, nvfp4.block_scale_interleave(scales), factors_by_row(layer, getattr(layer, "weight_scale_2", None))


def factors_by_row(layer: Any, of_parts: Tensor | None) -> Tensor:
    """Each fused projection's own global scale, where known. Marlin takes one, so servers keep only the largest.

    The shape never depends on the values, since a reload must refill the memory that CUDA graphs read.
    """
    if of_parts is None or of_parts.shape != (len(layer.logical_widths),) or not (of_parts > 0).all():
        return layer.weight_global_scale.data.float().expand(len(layer.weight)).clone()
    parts = zip(of_parts.data.float(), layer.logical_widths, strict=True)
    return torch.cat([factor.expand(width) for factor, width in parts])


def padded_input(x: Tensor, depth: int) -> Tensor:
    """By the layer's own `depth`, so that an input of another is still refused."""
    missing = -depth % _DEPTH_MULTIPLE
    return pad(x, (0, missing)) if missing else x
