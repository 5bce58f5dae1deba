"""`kv_b_proj` as a matrix. It is read at every call and never kept, so weights may change at any time."""

from typing import Any

import torch
from torch import Tensor, nn


def unfit_projection(projection: Any) -> str | None:
    """Why calling it might do more than multiply by a matrix."""
    if _is_nvfp4(projection):
        if projection.input_global_scale_bits is not None:
            return "kv_b_proj rounds its input to NVFP4, and so cannot be absorbed"
    elif type(projection).__name__ == "FP8Linear":
        # With wider weights, Transformers' layer is a plain one.
        if projection.weight.element_size() == 1:
            return "kv_b_proj rounds its input to FP8, and so cannot be absorbed; give it 16-bit weights"
    elif type(projection).forward is not nn.Linear.forward:
        return f"kv_b_proj is a {type(projection).__name__}, which cannot be absorbed; merge or dequantise it"
    if not _is_nvfp4(projection) and type(projection.weight) not in (nn.Parameter, Tensor):
        return f"kv_b_proj's weight is a {type(projection.weight).__name__}, which cannot be absorbed"
    if projection.bias is not None:
        return "kv_b_proj has a bias"
    if projection._forward_hooks or projection._forward_pre_hooks or not _has_own_forward(projection):
        return "kv_b_proj has hooks, which expect to see every cached token"
    return None


def up_projection(projection: Any, latent: Tensor) -> Tensor:
    """[heads * (nope + value), rank], on the latent's device and in its dtype."""
    if not _is_nvfp4(projection):
        weight = projection.weight
        if weight.device == latent.device and weight.dtype == latent.dtype:
            return weight
    # Packed, offloaded or autocast. The layer knows how to reach its weights, for the price of `rank` tokens.
    return projection(torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)).T


def _is_nvfp4(projection: Any) -> bool:
    # By name, since the class belongs to a kernel that need not be loaded.
    return type(projection).__name__ == "NVFP4Linear"


def _has_own_forward(projection: Any) -> bool:
    """Accelerate's wrapper for a `device_map` only moves tensors."""
    if "forward" not in projection.__dict__:
        return True
    hook = getattr(projection, "_hf_hook", None)
    only_moves = all(type(each).__name__ == "AlignDevicesHook" for each in getattr(hook, "hooks", [hook]))
    return only_moves and getattr(projection._old_forward, "__func__", None) is type(projection).forward
