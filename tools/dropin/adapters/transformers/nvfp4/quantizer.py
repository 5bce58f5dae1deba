"""The steps of `from_pretrained` and `save_pretrained`, in the order in which Transformers takes them."""

import logging
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer
from transformers.quantizers.quantizers_utils import should_convert_module
from transformers.utils.logging import tqdm

from ...changes import summarise
from . import assembly, saving
from .experts import find_experts, weight_names
from .rounding import Rounding, are_wanted, check_patterns, choose_experts, choose_layers
from .stored import Stored, find_stored

LOG = logging.getLogger("dropin")
_BYTES_PER_WEIGHT = 1 / 2 + 1 / 16


class NVFP4Quantizer(HfQuantizer):
    """The model keeps its own modules, less their weights, until Transformers has initialised and placed it."""

    quantization_config: Any

    def __init__(self, quantization_config: Any, **options: Any) -> None:
        super().__init__(quantization_config, **options)
        self.device_map: Any = None
        self.files: list[str] = []
        self.weight_counts: dict[str, int] = {}  # of each parameter that will be in NVFP4
        self.stored: Stored | None = None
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
        stored = find_stored(model, self.files, weight_conversions)
        if stored.layers or stored.experts:
            self._expect(model, stored, patterns)
        elif self.pre_quantized:
            raise ValueError(
                f"the config says NVFP4, but no safetensors file holds such a layer of the model, in {self.files}"
            )
        else:
            self._choose(model, patterns)
        self._refuse_offloading()
        return weight_conversions

    def _expect(self, model: Any, stored: Stored, patterns: list[str]) -> None:
        self.stored, self.pre_quantized = stored, True
        wanted = [name for name, experts in find_experts(model).items() if are_wanted(name, experts, patterns)]
        unwanted = [name for name in stored.layers if not should_convert_module(name, patterns)]
        if unwanted := unwanted + [name for name in stored.experts if name not in wanted]:
            raise ValueError(f"modules_to_not_convert is {patterns}, but the checkpoint has {unwanted[0]} in NVFP4")
        self.left = [(name, "the checkpoint has them in 16 bits") for name in wanted if name not in stored.experts]
        self._count_weights(model, stored.layers, stored.experts)
        for name, layer in stored.layers.items():
            assembly.vacate(model, name, loads_bias=f"{layer.name}.bias" in layer.files)
        for name in stored.experts:
            assembly.vacate_experts(model.get_submodule(name))
        ignored = model._keys_to_ignore_on_load_unexpected or ()
        model._keys_to_ignore_on_load_unexpected = {*ignored, stored.reported_keys}

    def _choose(self, model: Any, patterns: list[str]) -> None:
        layers, left_layers = choose_layers(model, patterns)
        self.rounding.forms, left_experts = choose_experts(model, patterns)
        self.left = left_layers + left_experts
        if not layers and not self.rounding.forms:
            reasons = "; ".join(summarise(self.left)) or "it has no nn.Linear but heads and those to leave"
            raise ValueError(f"nothing in a {type(model).__name__} can be quantised: {reasons}")
        self._count_weights(model, layers, self.rounding.forms)

    def _count_weights(self, model: Any, layers: Iterable[str], experts: Iterable[str]) -> None:
        keys = [f"{name}.weight" for name in layers]
        keys += [f"{name}.{part}" for name in experts for part in weight_names(model.get_submodule(name))]
        self.weight_counts = {key: model.get_parameter(key).numel() for key in keys}

    def _refuse_offloading(self) -> None:
        """Experts that are yet to be quantised can stay as they are."""
        if not isinstance(self.device_map, dict):
            return
        has_gpu = not {"cpu", "disk"}.issuperset(map(str, self.device_map.values()))
        offloaded = {}
        for key in self.weight_counts:
            place = str(get_device(self.device_map, key))
            if place == "disk" or (place == "cpu" and has_gpu):
                offloaded[_owner(key)] = place
        for name, place in offloaded.items():
            if self.rounding.forms.pop(name, None) is None:
                raise ValueError(f"device_map puts {name} on {place!r}, but NVFP4 layers cannot be offloaded")
            self.left.append((name, f"device_map offloads them to {place!r}"))
        self.weight_counts = {key: count for key, count in self.weight_counts.items() if _owner(key) not in offloaded}

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        if param_name in self.weight_counts:
            return self.weight_counts[param_name] * _BYTES_PER_WEIGHT / param.numel()
        return param.element_size()

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return param_name in self.weight_counts

    def get_quantize_ops(self) -> Rounding:
        return self.rounding

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> Any:
        if self.rounding.fault:
            raise self.rounding.fault
        linears, experts = [], []
        names = dict.fromkeys(map(_owner, self.weight_counts))
        for name in tqdm(names, desc="Reading NVFP4 layers") if self.stored else names:
            stock = model.get_submodule(name)
            is_linear = isinstance(stock, torch.nn.Linear)
            if (layer := self._layer_for(name, stock)) is None:
                reason = "it as one matrix" if is_linear else "them whole and apart from others"
                self.left.append((name, f"the checkpoint does not hold {reason}"))
            elif is_linear:
                assembly.replace(model, name, layer)
                linears.append(name)
            else:
                assembly.substitute(model, name, layer)
                experts.append(name)
        self.weight_counts, self.stored = {}, None
        assembly.share_inputs(model, linears)
        saving.describe(model)
        LOG.info("dropin holds %d linear layers and %d layers of experts in NVFP4", len(linears), len(experts))
        for line in summarise(self.left):
            LOG.warning("dropin did not quantise %s", line)
        return model

    def _layer_for(self, name: str, stock: Any) -> Any:
        if self.stored is None:
            return self.rounding.layers.pop(name, None)
        if name in self.stored.experts:
            return self.stored.experts[name].read(stock.down_proj.device)
        return self.stored.layers[name].read(stock, self.quantization_config.weight_only)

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


def _owner(key: str) -> str:
    return key.rpartition(".")[0]
