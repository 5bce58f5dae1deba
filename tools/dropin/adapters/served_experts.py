"""NVFP4 experts as vLLM and SGLang load them for Marlin, on `experts_fp4`. Activations stay in 16 bits.

Every tensor keeps the experts as its first dimension, by which the servers' load balancers move them.
"""

from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .served_nvfp4 import BLOCK

_TILE_BLOCKS = 4  # across a tile of the 128x4 layout


class Projection(NamedTuple):
    """Of every local expert. In the first projection, the gate's rows and its alpha come before up's."""

    codes: Tensor
    scales: Tensor
    alphas: Tensor

    @classmethod
    def loaded(cls, layer: Any, name: str) -> "Projection":
        """`name` is "w13" or "w2". compressed-tensors has names of its own, and stores 1 / alpha."""
        is_packed = hasattr(layer, f"{name}_weight_packed")
        keys = ("_packed", "_scale", "_global_scale") if is_packed else ("", "_scale", "_scale_2")
        codes, scales, stored = (getattr(layer, f"{name}_weight{key}").data for key in keys)
        stored = stored.reshape(len(stored), -1)
        # A loader may give a fused gate and up only the scale that Marlin reads.
        stored = stored.where(stored != 0, stored[:, :1])
        return cls(codes, scales, 1 / stored if is_packed else stored)

    def arranged(self, nvfp4: ModuleType, has_halves: bool = False) -> "Projection":
        """Rewrites the loaded tensors. `has_halves` says that all of the gate's rows come before up's.

        Each expert's scales become flat, so that what was saved afterwards cannot pass for a checkpoint's.
        """
        codes, scales = self.codes, self.scales.view(torch.uint8)
        if has_halves:
            for rows in (*codes, *scales):
                rows.copy_(torch.stack(rows.chunk(2), 1).flatten(0, 1))
        return Projection(codes, nvfp4.block_scale_interleave(scales).view(len(codes), -1), self.alphas)

    def for_kernel(self) -> tuple[Tensor, Tensor, Tensor]:
        experts, _, width = self.codes.shape
        blocks = 2 * width // BLOCK
        return self.codes, self.scales.view(experts, -1, blocks + -blocks % _TILE_BLOCKS), self.alphas


def why_not_loaded(layer: Any) -> str | None:
    """Why the tensors that a server made for its loader are not ones that we take."""
    if any(getattr(layer, f"{name}_bias", None) is not None for name in ("w13", "w2")):
        return "it has biases"
    if layer.params_dtype not in (torch.bfloat16, torch.float16):
        return f"its activations are {layer.params_dtype}"
    for name in "w13", "w2":
        codes: Any = getattr(layer, f"{name}_weight_packed", getattr(layer, f"{name}_weight", None))
        scales = getattr(layer, f"{name}_weight_scale")
        shape = (*scales.shape[:-1], scales.shape[-1] * BLOCK // 2)
        if (codes.dtype, codes.shape, scales.dtype) != (torch.uint8, shape, torch.float8_e4m3fn):
            held = f"{codes.dtype} {list(codes.shape)} with scales of {scales.dtype} {list(scales.shape)}"
            return f"its {name} is {held}, not one e4m3 for each {BLOCK} codes"
    return None


def local_ids(ids: Tensor, expert_map: Tensor) -> Tensor:
    """Padding has an id of -1, which as an index would find the last expert."""
    return expert_map[ids].where(ids >= 0, -1)
