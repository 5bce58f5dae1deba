"""`kv_b_proj` as a matrix. It is read at every call and never kept, so weights may change at any time."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.integrations.finegrained_fp8 import FP8Linear


def unfit_projection(projection: Any) -> str | None:
    """Why calling it might do more than multiply by a matrix."""
    if _is_nvfp4(projection):
        if projection.input_global_scale_bits is not None:
            return "kv_b_proj rounds its input to NVFP4, and so cannot be absorbed"
    elif _is_fp8(projection):
        if reason := _unfit_fp8(projection):
            return reason
    elif type(projection).forward not in (nn.Linear.forward, FP8Linear.forward):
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
    if _is_fp8(projection):
        return _fetched_and_dequantised(projection, latent)
    if not _is_nvfp4(projection):
        weight = projection.weight
        if weight.device == latent.device and weight.dtype == latent.dtype:
            return weight
    # Packed, offloaded or autocast. The layer knows how to reach its weights, for the price of `rank` tokens.
    return projection(torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)).T


def _is_fp8(projection: Any) -> bool:
    """With wider weights, Transformers' layer is a plain one."""
    return type(projection).forward is FP8Linear.forward and projection.weight.element_size() == 1


def _unfit_fp8(projection: Any) -> str | None:
    weight, scales = projection.weight, projection.weight_scale_inv
    if not weight.is_floating_point() or not scales.is_floating_point():
        return f"kv_b_proj has {weight.dtype} weights and {scales.dtype} scales, which cannot be absorbed"
    rows, columns = _block_of(projection)
    if weight.shape[1] % columns or scales.numel() != -(-weight.shape[0] // rows) * (weight.shape[1] // columns):
        return "kv_b_proj's FP8 scales are not one for each block, or its last column of blocks is partial"
    return None


def _block_of(projection: Any) -> tuple[int, int]:
    rows, columns = projection.block_size or projection.weight.shape
    return min(rows, projection.weight.shape[0]), min(columns, projection.weight.shape[1])


def _fetched_and_dequantised(projection: Any, latent: Tensor) -> Tensor:
    """Not by way of an identity, which the layer would round. So it is we who have accelerate fetch the weights."""
    if projection.weight.device == latent.device:
        return _dequantised(projection, latent.dtype)
    projection._hf_hook.pre_forward(projection, latent)
    weight = _dequantised(projection, latent.dtype)
    return projection._hf_hook.post_forward(projection, weight).to(latent.device)


def _dequantised(projection: Any, dtype: torch.dtype) -> Tensor:
    """Widening is exact, and the product is in float32, so each weight is rounded once."""
    (rows, columns), weight = _block_of(projection), projection.weight.to(dtype)
    scales = projection.weight_scale_inv.float().reshape(-1, weight.shape[1] // columns, 1)
    scales = scales.repeat_interleave(rows, dim=0)[: weight.shape[0]]
    return weight.unflatten(1, (-1, columns)).mul_(scales).flatten(1)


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
