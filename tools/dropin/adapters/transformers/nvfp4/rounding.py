"""Quantising a 16-bit checkpoint's layers, each as Transformers reads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from ....cached import load
from .schemes import NUMBERS
from .stored import is_plain_linear

# They are small, and a rounded score sends a token to other experts.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def check_patterns(model: nn.Module, patterns: Sequence[str]) -> None:
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    for pattern in patterns:
        if all(should_convert_module(name, [pattern]) for name in names):
            raise ValueError(f"modules_to_not_convert holds {pattern!r}, which matches no linear layer of the model")


def choose_layers(model: Any, patterns: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """The linear layers to quantise, and with a reason each, those that a user might expect among them."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    # Transformers knows a classifier by the model's last parameter, and names its layer only if that is no bias.
    heads_and_tied = {key.removesuffix(".bias") for key in get_keys_to_not_convert(model)}
    in_float32 = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    chosen, left = [], []
    for name, linear in linears.items():
        is_router = not _ROUTERS.isdisjoint(name.split("."))
        if name in heads_and_tied or is_router or not should_convert_module(name, list(patterns)):
            continue
        if any(f".{part}." in f".{name}." for part in in_float32):
            left.append((name, "the model asks for more precision there"))
        elif not is_plain_linear(linear):
            left.append((name, f"{type(linear).__name__} has a forward of its own"))
        elif linear.in_features % 16:
            left.append((name, f"its {linear.in_features} inputs are no multiple of {NUMBERS['group_size']}"))
        else:
            chosen.append(name)
    return chosen, left


class Rounding(ConversionOps):
    """Keeps the quantised layers, and gives Transformers one element in place of each weight."""

    def __init__(self) -> None:
        self.layers: dict[str, Any] = {}
        # Transformers would turn it into a line of its report, and raise an error that names nothing.
        self.fault: ValueError | None = None

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **context: Any
    ) -> dict[str, Any]:
        key = context["full_layer_name"]
        if target_patterns != [key]:
            return input_dict  # split or permuted on its way in, which saving could not undo in 4 bits
        name, [weight] = key.removesuffix(".weight"), input_dict[key]
        if self.fault is None:
            try:
                self.layers[name] = _quantized(weight, context["model"].get_submodule(name))
            except ValueError as error:
                self.fault = ValueError(f"{key} cannot be quantised: {error}")
        return {key: weight.new_zeros(1, 1)}


def _quantized(weight: Tensor, linear: nn.Linear) -> Any:
    if weight.shape != linear.weight.shape:
        raise ValueError(f"it has shape {list(weight.shape)}, but the model's has {list(linear.weight.shape)}")
    source = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
    visits_gpu = weight.is_cpu and torch.cuda.is_available()
    source.weight = nn.Parameter(weight.cuda() if visits_gpu else weight, requires_grad=False)
    return load("nvfp4").NVFP4Linear.from_linear(source).to(weight.device)
