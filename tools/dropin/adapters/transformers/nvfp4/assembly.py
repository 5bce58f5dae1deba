"""Putting quantised layers in a model."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from ....cached import load
from .experts import weight_names

# Children that most models call with one input. Where one does not, the kernel notices.
_SIBLINGS = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("q_proj", "kv_a_proj_with_mqa"),
    ("query", "key", "value"),
)


def vacate(model: Any, name: str, loads_bias: bool) -> None:
    """Have Transformers load no weight for this layer. It still gives the stand-in a device, and loads the bias."""
    linear = model.get_submodule(name)
    _stand_in(linear, "weight")
    # Or the stand-in would have the layer initialised, and a model's own code may zero a bias that is already loaded.
    linear._is_hf_initialized = loads_bias
    tied = model.all_tied_weights_keys
    for target in [target for target, source in tied.items() if f"{name}.weight" in (target, source)]:
        del tied[target]
        model.config.tie_word_embeddings = model.config.get_text_config(decoder=True).tie_word_embeddings = False


def vacate_experts(experts: nn.Module) -> None:
    for name in weight_names(experts):
        _stand_in(experts, name)


def _stand_in(module: nn.Module, name: str) -> None:
    weight = getattr(module, name)
    delattr(module, name)
    module.register_buffer(name, weight.new_empty([1] * weight.ndim), persistent=False)


def replace(model: nn.Module, name: str, layer: Any) -> None:
    """The layer takes over the device, dtype, bias and Accelerate's hook of the `nn.Linear` that stood there."""
    linear: Any = model.get_submodule(name)
    layer.to(linear.weight.device, linear.weight.dtype)
    layer.bias = linear.bias
    substitute(model, name, layer)


def substitute(model: nn.Module, name: str, layer: nn.Module) -> None:
    stock = model.get_submodule(name)
    layer.train(stock.training)
    if hook := getattr(stock, "_hf_hook", None):
        from accelerate.hooks import add_hook_to_module

        add_hook_to_module(layer, hook)
    model.set_submodule(name, layer)


def share_inputs(model: nn.Module, names: Iterable[str]) -> None:
    remaining = set(names)
    for name, parent in list(model.named_modules()):
        for siblings in _SIBLINGS:
            group = {f"{name}.{sibling}": sibling for sibling in siblings if f"{name}.{sibling}" in remaining}
            depths = {getattr(parent, sibling).in_features for sibling in group.values()}
            if len(group) > 1 and len(depths) == 1 and not isinstance(parent, (nn.Sequential, nn.ModuleDict)):
                load("nvfp4").share_input(parent, *group.values())
                remaining -= group.keys()
