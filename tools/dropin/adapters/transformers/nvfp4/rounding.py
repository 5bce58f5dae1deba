"""Quantising a 16-bit checkpoint's layers, each as Transformers reads it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers.base import get_keys_to_not_convert
from transformers.quantizers.quantizers_utils import should_convert_module

from ....cached import load
from .experts import Form, find_experts, form_of, projections, weight_names
from .schemes import NUMBERS
from .stored import is_plain_linear

# They are small, and a rounded score sends a token to other experts.
_ROUTERS = {"gate", "router", "shared_expert_gate"}


def check_patterns(model: nn.Module, patterns: Sequence[str]) -> None:
    names = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
    names += [each for name, experts in find_experts(model).items() for each in _names_of(name, experts)]
    for pattern in patterns:
        if all(should_convert_module(name, [pattern]) for name in names):
            raise ValueError(f"modules_to_not_convert holds {pattern!r}, which matches no linear layer or experts")


def _names_of(name: str, experts: nn.Module) -> list[str]:
    return [name, *(key for key, _ in experts.named_parameters(name, recurse=False))]


def are_wanted(name: str, experts: nn.Module, patterns: Sequence[str]) -> bool:
    """Naming one of their weights, such as "down_proj", leaves the experts whole."""
    return all(should_convert_module(each, list(patterns)) for each in _names_of(name, experts))


def _needs_precision(model: Any, name: str) -> bool:
    in_float32 = {*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())}
    return any(f".{part}." in f".{name}." for part in in_float32)


def choose_layers(model: Any, patterns: Sequence[str]) -> tuple[list[str], list[tuple[str, str]]]:
    """The linear layers to quantise, and with a reason each, those that a user might expect among them."""
    linears = {name: module for name, module in model.named_modules() if isinstance(module, nn.Linear)}
    # Transformers knows a classifier by the model's last parameter, and names its layer only if that is no bias.
    heads_and_tied = {key.removesuffix(".bias") for key in get_keys_to_not_convert(model)}
    chosen, left = [], []
    for name, linear in linears.items():
        is_router = not _ROUTERS.isdisjoint(name.split("."))
        if name in heads_and_tied or is_router or not should_convert_module(name, list(patterns)):
            continue
        if _needs_precision(model, name):
            left.append((name, "the model asks for more precision there"))
        elif not is_plain_linear(linear):
            left.append((name, f"{type(linear).__name__} has a forward of its own"))
        elif linear.in_features % 16:
            left.append((name, f"its {linear.in_features} inputs are no multiple of {NUMBERS['group_size']}"))
        else:
            chosen.append(name)
    return chosen, left


def choose_experts(model: Any, patterns: Sequence[str]) -> tuple[dict[str, Form], list[tuple[str, str]]]:
    """The experts to quantise, and with a reason each, the others that the user did not name."""
    chosen, left = {}, []
    for name, experts in find_experts(model).items():
        if not are_wanted(name, experts, patterns):
            continue
        if _needs_precision(model, name):
            left.append((name, "the model asks for more precision there"))
        elif isinstance(form := form_of(experts), str):
            left.append((name, form))
        else:
            chosen[name] = form
    return chosen, left


class Rounding(ConversionOps):
    """Keeps the quantised layers, and gives Transformers one element in place of each weight."""

    def __init__(self) -> None:
        self.layers: dict[str, Any] = {}
        self.forms: dict[str, Form] = {}  # of the experts to quantise
        # Transformers would turn it into a line of its report, and raise an error that names nothing.
        self.fault: ValueError | None = None

    def convert(
        self, input_dict: dict[str, Any], source_patterns: list[str], target_patterns: list[str], **context: Any
    ) -> dict[str, Any]:
        key = context["full_layer_name"]
        name, _, part = key.rpartition(".")
        # Split or permuted on its way in, which saving could not undo in 4 bits. Experts are saved one by one.
        if (len(input_dict) > 1) if name in self.forms else (target_patterns != [key]):
            return input_dict
        module, weight = context["model"].get_submodule(name), input_dict[key]
        weight = weight[0] if isinstance(weight, list) else weight
        if self.fault is None:
            try:
                if weight.shape != (shape := getattr(module, part).shape):
                    raise ValueError(f"it has shape {list(weight.shape)}, but the model's has {list(shape)}")
                if name not in self.forms:
                    self.layers[name] = _quantized(weight, module)
                elif all(parameter.is_meta for parameter in module.parameters()):
                    return input_dict  # the module keeps it until its other weight comes
                else:
                    module.register_parameter(part, nn.Parameter(weight, requires_grad=False))
                    self.layers[name] = _quantized_experts(module, self.forms[name])
            except ValueError as error:
                self.fault = ValueError(f"{name if name in self.forms else key} cannot be quantised: {error}")
        if name in self.forms:
            for each in weight_names(module):
                module.register_parameter(each, nn.Parameter(weight.new_zeros(1, 1, 1)))
        return {key: weight.new_zeros([1] * weight.ndim)}


def _quantized_experts(experts: Any, form: Form) -> Any:
    device = experts.down_proj.device
    visits_gpu = device.type == "cpu" and torch.cuda.is_available()
    weights = projections(experts.cuda() if visits_gpu else experts)
    return load("nvfp4").NVFP4Experts.from_weights(*weights, form.activation, form.limit).to(device)


def _quantized(weight: Tensor, linear: nn.Linear) -> Any:
    source = nn.Linear(linear.in_features, linear.out_features, bias=False, device="meta")
    visits_gpu = weight.is_cpu and torch.cuda.is_available()
    source.weight = nn.Parameter(weight.cuda() if visits_gpu else weight, requires_grad=False)
    return load("nvfp4").NVFP4Linear.from_linear(source).to(weight.device)
