"""A model with NVFP4 layers, in the format of compressed-tensors."""

import re
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils.quantization_config import QuantizationConfigMixin

from ....cached import load
from .experts import find_experts
from .schemes import COMPRESSED_TENSORS, FORMAT, NUMBERS

_ARGUMENTS = {**NUMBERS, "strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}


class SavedConfig(QuantizationConfigMixin):
    """What `config.json` says of the model's layers as they are now. Making it needs no compressed-tensors."""

    def __init__(self, model: nn.Module) -> None:
        targets: dict[bool, list[str]] = {}
        for name, layer in _modules(model, "NVFP4Linear").items():
            targets.setdefault(layer.input_global_scale_bits is not None, []).append(name)
        if patterns := _patterns(model, _modules(model, "NVFP4Experts")):
            targets.setdefault(False, []).extend(patterns)
        self.quant_method = COMPRESSED_TENSORS  # type: ignore[assignment]
        self.format, self.quantization_status = FORMAT, "compressed"
        self.config_groups = {
            f"group_{number}": {
                "targets": names if len(targets) > 1 else ["Linear"],
                "format": FORMAT,
                "weights": {**_ARGUMENTS, "dynamic": False},
                "input_activations": {**_ARGUMENTS, "dynamic": "local"} if quantizes_inputs else None,
            }
            for number, (quantizes_inputs, names) in enumerate(targets.items())
        }
        self.ignore = [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]
        self.ignore += _patterns(model, find_experts(model))


def _patterns(model: Any, experts: Iterable[str]) -> list[str]:
    """Other readers take each projection of an expert for an `nn.Linear`, under the model's name or the file's."""
    if not (keys := {f"{name}.0.": torch.empty(0) for name in experts}):
        return []
    names = (key.removesuffix("0.") for key in keys | revert_weight_conversion(model, keys))
    return [rf"re:{re.escape(name)}\d+\." for name in names]


def describe(model: Any) -> None:
    vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
    model.config.quantization_config = SavedConfig(model)


def state_to_save(model: Any) -> dict[str, Tensor]:
    layers, experts = _modules(model, "NVFP4Linear"), _modules(model, "NVFP4Experts")
    ours = layers.keys() | experts.keys()
    state = {key: value for key, value in model.state_dict().items() if key.rpartition(".")[0] not in ours}
    if not getattr(model.config, "tie_word_embeddings", False):
        # A layer in NVFP4 has cleared the flag. No tie will be made on loading, yet Transformers would save one copy.
        state |= {key: state[key].to("cpu", copy=True) for key in model.all_tied_weights_keys if key in state}
    for name, layer in layers.items():
        # The reordered scales are copies, and Transformers copies views such as joined codes. The GPU may have no room.
        state |= {key: tensor.cpu() for key, tensor in layer.to_checkpoint(name).items()}
    projections = _projection_names(model)
    for name, layer in experts.items():
        state |= layer.to_checkpoint(name, projections=projections, device="cpu")
    return state


def _projection_names(model: Any) -> tuple[str, str, str]:
    """Of an expert's gate, up and down, as this kind of model's own checkpoints have them."""
    sources = (source for each in get_model_conversion_mapping(model) for source in each.source_patterns)
    is_like_mixtral = any(source.endswith("experts.*.w1.weight") for source in sources)
    return ("w1", "w3", "w2") if is_like_mixtral else ("gate_proj", "up_proj", "down_proj")


def _modules(model: nn.Module, class_name: str) -> dict[str, Any]:
    kind = getattr(load("nvfp4"), class_name)
    return {name: module for name, module in model.named_modules() if isinstance(module, kind)}
