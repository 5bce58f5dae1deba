"""The names that each writer gives to a layer's tensors, and what its global scales mean."""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

from ..layouts import SfLayout
from ..operands import FLOATS
from .stored import Stored
from .values import check_positive

LARGEST_VALUE = 6 * 448


class Dialect(NamedTuple):
    codes: str
    scales: str
    weight_global: str
    input_global: str
    holds_reciprocals: bool
    layout: SfLayout | None = None  # if all who use these names agree on it
    extras: tuple[str, ...] = ()


MODELOPT = Dialect("weight", "weight_scale", "weight_scale_2", "input_scale", True, extras=("comfy_quant",))
COMPRESSED_TENSORS = Dialect("weight_packed", "weight_scale", "weight_global_scale", "input_global_scale", False)
LIGHTX2V = COMPRESSED_TENSORS._replace(codes="weight", layout=SfLayout.layout_128x4, extras=("alpha", "input_absmax"))
TORCHAO = Dialect("_weight_qdata", "_weight_scale", "_weight_per_tensor_scale", "_weight_act_per_tensor_scale", True)

# These describe attention's operands or record calibration, and leave the layer's product alone.
_HARMLESS = {
    *(f"{operand}_{part}" for operand in ("q", "k", "v", "prob") for part in ("scale", "zero_point")),
    *("k_bias", "v_bias", "weight_quantizer._amax", "input_quantizer._amax"),
}
_ZERO_POINTS = ("weight_zero_point", "input_zero_point")
_FEATURES = {
    "pre_quant_scale": "AWQ's scaling of the inputs",
    "weight_g_idx": "reordering the inputs",
    "svdquant_lora_a": "SVDQuant's low-rank branch",
    "svdquant_lora_b": "SVDQuant's low-rank branch",
}


def recognize(tensors: Mapping[str, Stored], name: str, prefix: str) -> Dialect:
    if TORCHAO.codes in tensors:
        dialect = TORCHAO
    elif COMPRESSED_TENSORS.codes in tensors:
        dialect = COMPRESSED_TENSORS
    elif MODELOPT.weight_global not in tensors and (LIGHTX2V.weight_global in tensors or "alpha" in tensors):
        dialect = LIGHTX2V
    else:
        dialect = MODELOPT
    needed = [dialect.codes, dialect.scales]
    if _holds_alpha(tensors, dialect):
        needed.append(dialect.input_global)
    elif dialect is not TORCHAO:
        needed.append(dialect.weight_global)
    if missing := [prefix + key for key in needed if key not in tensors]:
        found = [stored.key for stored in tensors.values()]
        raise ValueError(f"tensors hold no NVFP4 layer {name!r}: missing {missing}, found {found[:8]}")
    return dialect


def refuse_strangers(tensors: Mapping[str, Stored], dialect: Dialect, name: str) -> None:
    """Any tensor under the layer's name may change its meaning, unless it is known not to."""
    known = {dialect.codes, dialect.scales, dialect.weight_global, dialect.input_global, *dialect.extras}
    known |= {"bias", "weight_shape", *_ZERO_POINTS, *_HARMLESS}
    if name.endswith(("k_proj", "v_proj")):
        known.add("output_scale")  # the cache's scale, in older exports
    faults = [
        f"{stored.key} ({_FEATURES[key]})" if key in _FEATURES else stored.key
        for key, stored in tensors.items()
        if key not in known
    ]
    faults += [
        f"{tensors[key].key} (asymmetric quantisation)"
        for key in _ZERO_POINTS
        if key in tensors and tensors[key].whole().float().any()
    ]
    if faults:
        raise ValueError(f"tensors hold {', '.join(faults[:8])}, which an NVFP4 layer cannot honour")


def read_factors(
    tensors: Mapping[str, Stored], dialect: Dialect, weight_only: bool, device: torch.device
) -> tuple[Tensor, Tensor | None]:
    """`linear_fp4`'s `alpha` and `input_global_scale`, with one element each."""

    def read(key: str) -> Tensor:
        return read_factor(tensors[key], device)

    if _holds_alpha(tensors, dialect):
        alpha, stored = read("alpha"), read(dialect.input_global)
        return (alpha * stored, None) if weight_only else (alpha, stored)
    has_global = dialect.weight_global in tensors
    product = read(dialect.weight_global) if has_global else torch.ones(1, dtype=torch.float32, device=device)
    input_global_scale = None
    if not weight_only and ("input_absmax" in tensors or dialect.input_global in tensors):
        stored = LARGEST_VALUE / read("input_absmax") if "input_absmax" in tensors else read(dialect.input_global)
        product = product * stored
        input_global_scale = 1 / stored if dialect.holds_reciprocals else stored
    return product if dialect.holds_reciprocals else 1 / product, input_global_scale


def _holds_alpha(tensors: Mapping[str, Stored], dialect: Dialect) -> bool:
    """LightX2V stores either the finished factor, or what it is made from."""
    return dialect is LIGHTX2V and "alpha" in tensors and "input_absmax" not in tensors


def read_factor(stored: Stored, device: torch.device, checks_value: bool = True) -> Tensor:
    if stored.dtype not in FLOATS or torch.Size(stored.shape).numel() != 1:
        raise ValueError(f"{stored.key} must be a float of one element, got {stored.dtype} {list(stored.shape)}")
    factor = stored.whole().to(device, torch.float32, copy=True).view(1)
    if checks_value:
        check_positive(stored.key, factor)
    if stored.dtype == torch.float16 and factor.item() < torch.finfo(torch.float16).tiny:
        raise ValueError(f"{stored.key} is {factor.item()} in torch.float16, so a cast has cost it most of its digits")
    return factor
