"""The steps of `from_pretrained` and `save_pretrained`, in the order in which Transformers takes them."""

import logging
import re
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module

from ...changes import summarise
from . import assembly, saving
from .rounding import Rounding, check_patterns, choose_layers
from .stored import StoredLayer, find_stored_layers

LOG = logging.getLogger("dropin")
_BYTES_PER_WEIGHT = 1 / 2 + 1 / 16


class NVFP4Quantizer(HfQuantizer):
    """The model keeps its `nn.Linear` layers, less their weights, until Transformers has initialised and placed it."""

    quantization_config: Any

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.device_map: Any = None
        self.files: list[str] = []
        self.weight_counts: dict[str, int] = {}  # of each layer that will be in NVFP4
        self.stored: dict[str, StoredLayer] = {}
        self.left: list[tuple[str, str]] = []
        self.rounding = Rounding()

    def validate_environment(self, device_map: Any = None, **_: Any) -> None:
        """Called again once `device_map="auto"` has been worked out."""
        self.device_map = device_map
        self._refuse_offloading()

    def update_device_map(self, device_map: Any) -> Any:
        return {"": torch.cuda.current_device()} if device_map is None and torch.cuda.is_available() else device_map

    def _process_model_before_weight_loading(self, model: Any, **context: Any) -> None:
        if (distributed := getattr(model.config, "distributed_config", None)) is not None:
            raise ValueError(f"NVFP4 layers cannot be sharded, so use device_map, got distributed_config={distributed}")
        self.files = [str(file) for file in context["checkpoint_files"] or ()]

    def update_weight_conversions(self, weight_conversions: Any, model: Any) -> Any:
        """The first step that knows how the checkpoint's names become the model's."""
        if getattr(model, "hf_quantizer", None) is self:  # an adapter is being loaded
            return weight_conversions
        patterns = self.quantization_config.modules_to_not_convert
        check_patterns(model, patterns)
        self.stored = find_stored_layers(model, self.files, weight_conversions)
        names = list(self.stored)
        if self.stored:
            self.pre_quantized = True
            if unwanted := [name for name in names if not should_convert_module(name, patterns)]:
                raise ValueError(f"modules_to_not_convert is {patterns}, but the checkpoint has {unwanted[0]} in NVFP4")
        elif self.pre_quantized:
            raise ValueError(
                f"the config says NVFP4, but no safetensors file holds such a layer of the model, in {self.files}"
            )
        else:
            names, self.left = choose_layers(model, patterns)
            if not names:
                reasons = "; ".join(summarise(self.left)) or "it has no nn.Linear but heads and those to leave"
                raise ValueError(f"nothing in a {type(model).__name__} can be quantised: {reasons}")
        self.weight_counts = {name: model.get_submodule(name).weight.numel() for name in names}
        self._refuse_offloading()
        _warn_of_experts(model)
        for name, layer in self.stored.items():
            assembly.vacate(model, name, loads_bias=f"{layer.name}.bias" in layer.files)
        ours = {rf"(?:^|\.){re.escape(key)}$" for layer in self.stored.values() for key in layer.renamed_keys}
        model._keys_to_ignore_on_load_unexpected = {*(model._keys_to_ignore_on_load_unexpected or ()), *ours}
        return weight_conversions

    def _refuse_offloading(self) -> None:
        if not isinstance(self.device_map, dict):
            return
        has_gpu = not {"cpu", "disk"}.issuperset(map(str, self.device_map.values()))
        for name in self.weight_counts:
            place = str(get_device(self.device_map, f"{name}.weight"))
            if place == "disk" or (place == "cpu" and has_gpu):
                raise ValueError(f"device_map puts {name} on {place!r}, but NVFP4 layers cannot be offloaded")

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        name, _, part = param_name.rpartition(".")
        if part == "weight" and name in self.weight_counts:
            return self.weight_counts[name] * _BYTES_PER_WEIGHT / param.numel()
        return param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        name, _dot, part = param_name.rpartition(".")
        return part == "weight" and name in self.weight_counts

    def get_quantize_ops(self) -> Rounding:
        return self.rounding

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.rounding.fault:
            raise self.rounding.fault
        replaced = []
        for name in self.weight_counts:
            if name in self.stored:
                layer = self.stored[name].read(model.get_submodule(name), self.quantization_config.weight_only)
            elif (layer := self.rounding.layers.pop(name, None)) is None:
                self.left.append((name, "the checkpoint does not hold it as one matrix"))
                continue
            assembly.replace(model, name, layer)
            replaced.append(name)
        self.weight_counts, self.stored = {}, {}
        assembly.share_inputs(model, replaced)
        saving.describe(model)
        LOG.info("dropin holds %d linear layers in NVFP4", len(replaced))
        for line in summarise(self.left):
            LOG.warning("dropin did not quantise %s", line)
        return model

    def get_state_dict_and_metadata(self, model: Any) -> tuple[dict[str, Tensor], dict[str, str]]:
        state = saving.state_to_save(model)
        saving.describe(model)
        return state, {}

    def is_serializable(self) -> bool:
        return True

    @property
    def is_trainable(self) -> bool:
        """Gradients pass through the layers, so adapters can be trained."""
        return True

    @property
    def is_compileable(self) -> bool:
        return True


def _warn_of_experts(model: Any) -> None:
    parameters = dict(model.named_parameters())
    experts = sum(each.numel() for name, each in parameters.items() if "expert" in name and each.ndim == 3)
    if (share := experts / sum(each.numel() for each in parameters.values())) > 0.5:
        LOG.warning(
            "dropin: experts are %.0f%% of this model's weights, and stay in 16 bits, so NVFP4 saves little",
            100 * share,
        )
