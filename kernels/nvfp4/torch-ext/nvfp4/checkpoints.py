"""Reading one linear layer of a ModelOpt or compressed-tensors checkpoint. This needs no GPU."""

import math
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ._runtime import check_strided
from .layouts import BLOCK, SfLayout, scale_shape
from .operands import SCALE_DTYPES, as_bytes, check_depth, check_dtype, checked_codes, checked_factors


class _Format(NamedTuple):
    codes: str
    weight_global: str
    input_global: str
    holds_reciprocals: bool


_MODELOPT = _Format("weight", "weight_scale_2", "input_scale", holds_reciprocals=True)
_COMPRESSED_TENSORS = _Format("weight_packed", "weight_global_scale", "input_global_scale", holds_reciprocals=False)
_UNSUPPORTED = {"pre_quant_scale": "AWQ's scaling of the inputs", "weight_g_idx": "reordering the inputs"}


class Layer(NamedTuple):
    """With linear scales, and an alpha for each output."""

    codes: Tensor
    scales: Tensor
    alpha: Tensor
    bias: Tensor | None
    input_global_scale: Tensor | None


def _read_global_scale(tensors: Mapping[str, Tensor], key: str, device: torch.device) -> Tensor:
    scale = checked_factors(key, tensors[key], device)
    if not 0 < scale.item() < math.inf:
        raise ValueError(f"{key} must be positive and finite, got {scale.item()}")
    return scale


def read_layer(tensors: Mapping[str, Tensor], name: str, weight_only: bool) -> Layer:
    prefix = name and f"{name}."
    format_ = _COMPRESSED_TENSORS if prefix + _COMPRESSED_TENSORS.codes in tensors else _MODELOPT
    keys = [prefix + key for key in (format_.codes, "weight_scale", format_.weight_global)]
    if missing := [key for key in keys if key not in tensors]:
        raise ValueError(f"tensors hold no NVFP4 layer {name!r} of ModelOpt or compressed-tensors: missing {missing}")
    for key, feature in _UNSUPPORTED.items():
        if prefix + key in tensors:
            raise ValueError(f"tensors hold {prefix}{key}, but {feature} is not supported")
    codes_key, scales_key, global_key = keys
    codes, scales = checked_codes(codes_key, tensors[codes_key], ("N", "K / 2")), tensors[scales_key]
    columns, depth, device = codes.shape[0], 2 * codes.shape[1], codes.device
    check_depth(codes_key, depth)
    check_dtype(scales_key, scales, SCALE_DTYPES)
    check_strided(scales_key, scales, (columns, depth // BLOCK), SCALE_DTYPES, device)
    bias = tensors.get(prefix + "bias")
    if bias is not None:
        check_strided(prefix + "bias", bias, (columns,), (torch.bfloat16, torch.float16, torch.float32), device)

    product, input_global_scale = _read_global_scale(tensors, global_key, device), None
    input_key = prefix + format_.input_global
    if input_key in tensors and not weight_only:
        stored = _read_global_scale(tensors, input_key, device)
        product = product * stored
        input_global_scale = 1 / stored if format_.holds_reciprocals else stored
    alpha = product if format_.holds_reciprocals else 1 / product
    return Layer(codes, as_bytes(scales), alpha.expand(columns), bias, input_global_scale)


def fuse(layers: Mapping[str, Layer]) -> Layer:
    """One layer whose outputs are those of all. Each keeps its own global scale, through its alphas."""
    parts = list(layers.values())
    if len({part.codes.shape[1] for part in parts}) > 1:
        depths = {name: 2 * layer.codes.shape[1] for name, layer in layers.items()}
        raise ValueError(f"fused layers must have the same number of inputs, got {depths}")
    input_scales = {name: _number(layer.input_global_scale) for name, layer in layers.items()}
    if len(set(input_scales.values())) > 1:
        raise ValueError(f"fused layers must share an input scale unless weight_only is set, got {input_scales}")
    bias = None
    if any(part.bias is not None for part in parts):
        bias = torch.cat([torch.zeros_like(part.alpha) if part.bias is None else part.bias for part in parts])
    codes, scales, alpha = (torch.cat(tensors) for tensors in zip(*(part[:3] for part in parts), strict=True))
    return Layer(codes, scales, alpha, bias, parts[0].input_global_scale)


def _number(scale: Tensor | None) -> float | None:
    return None if scale is None else scale.item()


def tiled(scales: Tensor) -> Tensor:
    """What `block_scale_interleave` makes, on any device and in its 2-D shape."""
    rows, width = scale_shape(scales.shape[0], scales.shape[1], SfLayout.layout_128x4)
    padded = torch.nn.functional.pad(scales, (0, width - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.view(rows // 128, 4, 32, width // 4, 4).transpose(1, 3).reshape(rows, width)
