"""An NVFP4 linear layer as vLLM and SGLang hold it for Marlin, on `linear_fp4`. Activations stay in 16 bits."""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

BLOCK = 16


def arranged(nvfp4: ModuleType, layer: Any) -> tuple[Tensor, Tensor, Tensor]:
    """A loaded layer's codes, scales and factors."""
    codes, scales = layer.weight.data, layer.weight_scale.data.view(torch.uint8)
    return codes, nvfp4.block_scale_interleave(scales), factors_by_row(layer, getattr(layer, "weight_scale_2", None))


def factors_by_row(layer: Any, of_parts: Tensor | None) -> Tensor:
    """Each fused projection's own global scale, where known. Marlin takes one, so servers keep only the largest.

    The shape never depends on the values, since a reload must refill the memory that CUDA graphs read.
    """
    if of_parts is None or of_parts.shape != (len(layer.logical_widths),) or not (of_parts > 0).all():
        return layer.weight_global_scale.data.float().expand(len(layer.weight)).clone()
    parts = zip(of_parts.data.float(), layer.logical_widths, strict=True)
    return torch.cat([factor.expand(width) for factor, width in parts])
