"""A model with NVFP4 layers, in the format of compressed-tensors."""

from typing import Any

from torch import Tensor, nn
from transformers.utils.quantization_config import QuantizationConfigMixin

from ....cached import load
from .schemes import COMPRESSED_TENSORS, FORMAT, NUMBERS

_ARGUMENTS = {**NUMBERS, "strategy": "tensor_group", "symmetric": True, "scale_dtype": "torch.float8_e4m3fn"}


class SavedConfig(QuantizationConfigMixin):
    """What `config.json` says of the model's layers as they are now. Making it needs no compressed-tensors."""

    def __init__(self, model: nn.Module) -> None:
        targets: dict[bool, list[str]] = {}
        for name, layer in _layers(model).items():
            targets.setdefault(layer.input_global_scale_bits is not None, []).append(name)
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


def describe(model: Any) -> None:
    vars(model.config.get_text_config(decoder=True)).pop("quantization_config", None)
    model.config.quantization_config = SavedConfig(model)


def state_to_save(model: Any) -> dict[str, Tensor]:
    layers = _layers(model)
    state = {key: value for key, value in model.state_dict().items() if key.rpartition(".")[0] not in layers}
    if not getattr(model.config, "tie_word_embeddings", False):
        # A layer in NVFP4 has cleared the flag. No tie will be made on loading, yet Transformers would save one copy.
        state |= {key: state[key].to("cpu", copy=True) for key in model.all_tied_weights_keys if key in state}
    for name, layer in layers.items():
        # The reordered scales are copies, and Transformers copies views such as joined codes. The GPU may have no room.
        state |= {key: tensor.cpu() for key, tensor in layer.to_checkpoint(name).items()}
    return state


def _layers(model: nn.Module) -> dict[str, Any]:
    layer_class = load("nvfp4").NVFP4Linear
    return {name: module for name, module in model.named_modules() if isinstance(module, layer_class)}
