"""Checking a state dict before `load_state_dict` copies it, which converts any dtype without a word."""

import inspect
import traceback
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from ..layouts import BLOCK
from .arrangement import in_linear_order
from .values import check_bias, check_block_scales, check_positive

_DTYPES = {
    "codes": torch.uint8,
    "scales": torch.uint8,
    "alpha_bits": torch.int32,
    "input_global_scale_bits": torch.int32,
}


def is_saving_pretrained() -> bool:
    """Only those files get the marker, since other users of a state take each key for one of the layer's tensors.

    `save_pretrained` has no hook for a layer, and tells `state_dict` nothing, so only the stack can say.
    """
    return any(frame.f_code.co_name == "save_pretrained" for frame, _ in traceback.walk_stack(inspect.currentframe()))


def weight_marker(device: torch.device) -> Tensor:
    """Stands under `weight` in a saved model, so that a loader which expects an `nn.Linear` stops at its shape.

    With no such key, `from_pretrained` takes the weight for missing, and fills it with random numbers.
    """
    return torch.zeros(1, dtype=torch.uint8, device=device)


def is_weight_marker(value: object) -> bool:
    return isinstance(value, Tensor) and value.shape == (1,) and value.dtype == torch.uint8


def check_state(
    state: Mapping[str, Any], prefix: str, buffers: Mapping[str, Tensor | None], shape: tuple[int, int]
) -> None:
    """Missing keys and wrong shapes are left to torch, which reports them."""
    rows, depth = shape
    for name, buffer in buffers.items():
        key = prefix + name
        if not isinstance(value := state.get(key), Tensor):
            continue
        if buffer is None:
            raise ValueError(f"{key} needs a layer made with quantize_input=True: alpha_bits includes that scale")
        if name in _DTYPES:
            _check_bits(key, value, _DTYPES[name])
        if value.is_meta or value.shape != buffer.shape:
            continue
        if name == "scales":
            linear = in_linear_order(value.contiguous()).reshape(value.shape)
            check_block_scales(key, linear[:rows, : depth // BLOCK])
        elif name.endswith("_bits"):
            check_positive(key, value.view(torch.float32))
    if isinstance(bias := state.get(prefix + "bias"), Tensor) and not bias.is_meta:
        check_bias(prefix + "bias", bias.detach().float())


def check_experts_state(state: Mapping[str, Any], prefix: str, names: Iterable[str]) -> None:
    for name in names:
        key, kind = prefix + name, name.partition("_")[2]
        if not isinstance(value := state.get(key), Tensor):
            continue
        _check_bits(key, value, _DTYPES[kind])
        if kind == "scales" and not value.is_meta:
            check_block_scales(key, value)
        elif kind == "alpha_bits" and not value.is_meta:
            check_positive(key, value.view(torch.float32))


def _check_bits(key: str, value: Tensor, dtype: torch.dtype) -> None:
    if value.dtype != dtype:
        raise ValueError(f"{key} must be {dtype}, got {value.dtype}: it holds bits, which a cast destroys")
