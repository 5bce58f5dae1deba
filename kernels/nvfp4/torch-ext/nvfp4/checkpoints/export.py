"""Layers and experts as compressed-tensors stores them."""

from collections.abc import Iterable, Sequence

import torch
from torch import Tensor

from ..layouts import BLOCK
from .arrangement import in_linear_order
from .assembly import Weights
from .dialects import COMPRESSED_TENSORS
from .expert import Expert

_STEPS = (0, -1, 1, -2, 2, -3, 3)  # in float32's last place, nearest first


def export_layer(weights: Weights, name: str) -> dict[str, Tensor]:
    codes, scales, alpha, bias, input_scale, _ = weights
    if len(distinct := alpha.unique()) != 1:
        raise ValueError(
            f"{name or 'the layer'} has {len(distinct)} global scales, and compressed-tensors stores one. "
            "Layers that from_checkpoint fused must be saved apart"
        )
    linear = in_linear_order(scales.contiguous()).reshape(scales.shape)[: len(codes), : 2 * codes.shape[1] // BLOCK]
    tensors = {
        COMPRESSED_TENSORS.codes: codes,
        COMPRESSED_TENSORS.scales: linear.contiguous().view(torch.float8_e4m3fn),
        COMPRESSED_TENSORS.weight_global: nearest_storable(distinct, input_scale)[0],
        COMPRESSED_TENSORS.input_global: input_scale,
        "bias": bias,
    }
    prefix = name and f"{name}."
    return {prefix + key: tensor.detach() for key, tensor in tensors.items() if tensor is not None}


def export_experts(
    experts: Iterable[tuple[int, Expert]], name: str, projections: Sequence[str], device: torch.device | str | None
) -> dict[str, Tensor]:
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, got {name!r}")
    names = projections if isinstance(projections, (tuple, list)) else ()
    if len(names) != 3 or len({each for each in names if isinstance(each, str)}) != 3:
        raise ValueError(f"projections must be three names, for the gate, up and down, got {projections!r}")
    keys = COMPRESSED_TENSORS.codes, COMPRESSED_TENSORS.scales, COMPRESSED_TENSORS.weight_global
    tensors, prefix = {}, name and f"{name}."
    for number, expert in experts:
        for layer, projection in zip(names, expert, strict=True):
            if projection is None:
                continue
            codes, scales, alpha = projection
            for key, tensor in zip(keys, (codes, scales, nearest_storable(alpha, None)[0]), strict=True):
                copy = tensor.to(device, memory_format=torch.contiguous_format, copy=True)
                is_scales = key == COMPRESSED_TENSORS.scales
                tensors[f"{prefix}{number}.{layer}.{key}"] = copy.view(torch.float8_e4m3fn) if is_scales else copy
    return tensors


def nearest_storable(alpha: Tensor, input_scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """The weights' global scale from which a reader gets nearest to `alpha`, and what it gets. All are float32 [1].

    Two roundings lie between the two, so the plain reciprocal is not always the one that gives `alpha` back.
    """
    factor = 1 if input_scale is None else input_scale
    plain = (1 / (alpha.double() * factor)).float()
    steps = torch.tensor(_STEPS, dtype=torch.int32, device=alpha.device)
    candidates = (plain.view(torch.int32) + steps).view(torch.float32)
    results = 1 / (candidates * factor)
    best = (results - alpha).abs().argmin(0, keepdim=True)
    return candidates[best], results[best]
