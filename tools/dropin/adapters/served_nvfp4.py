"""An NVFP4 linear layer as vLLM and SGLang hold it for Marlin, on `linear_fp4`. Activations stay in 16 bits."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad

BLOCK = 16
# Hopper's path needs K to be a multiple of this, which a tensor-parallel shard often is not.
_DEPTH_MULTIPLE = 64


def arranged(nvfp4: ModuleType, layer: Any) -> dict[str, Tensor]:
    """The new values of a loaded layer's parameters."""
    codes, scales = layer.weight.data, layer.weight_scale.data.view(torch.uint8)
    if missing := -2 * codes.shape[1] % _DEPTH_MULTIPLE:
        codes, scales = pad(codes, (0, missing // 2)), pad(scales, (0, missing // BLOCK))
    alpha = layer.weight_global_scale.data.float()
    if (of_parts := getattr(layer, "weight_scale_2", None)) is not None:
        alpha = factors_by_row(alpha, of_parts.data, layer.logical_widths)
    return {"weight": codes, "weight_scale": nvfp4.block_scale_interleave(scales), "weight_global_scale": alpha}


def factors_by_row(shared: Tensor, of_parts: Tensor, widths: Sequence[int]) -> Tensor:
    """Each fused projection's own global scale, where they differ. Marlin takes one, so servers keep only `shared`."""
    if of_parts.shape != (len(widths),) or (of_parts == shared).all() or not (of_parts > 0).all():
        return shared
    return torch.cat([factor.expand(width) for factor, width in zip(of_parts.float(), widths, strict=True)])


def padded_input(x: Tensor, depth: int) -> Tensor:
    """By the layer's own `depth`, so that an input of another is still refused."""
    missing = -depth % _DEPTH_MULTIPLE
    return pad(x, (0, missing)) if missing else x
