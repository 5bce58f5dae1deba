"""The layers that a checkpoint holds in NVFP4. The kernel reads them, and Transformers all else."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from ....cached import load

# Experts that are one parameter have their scales beside it, as in `gate_up_proj_weight_scale`.
_SIGN = re.compile(r"(.+)[._](weight_packed|weight_scale|weight_scale_2|weight_global_scale|alpha_bits)")


class StoredLayer(NamedTuple):
    name: str  # in the checkpoint
    files: dict[str, str]  # of each of its keys
    renamed_keys: list[str]  # as Transformers reports them, but for the base model's prefix

    def read(self, linear: nn.Linear, weight_only: bool) -> Any:
        """On the CPU."""
        kernel = load("nvfp4")
        if f"{self.name}.alpha_bits" in self.files:
            layer = self._from_state(linear)
            if weight_only:
                layer = kernel.NVFP4Linear.from_checkpoint(layer.to_checkpoint(), weight_only=True)
        else:
            file = next(iter(self.files.values()))
            layer = kernel.NVFP4Linear.from_checkpoint(file, self.name, weight_only=weight_only)
            # ModelOpt stores reciprocals. This moves some by a last place, so that saving loses no bit.
            alpha, bits = layer.alpha_bits.view(torch.float32), layer.input_global_scale_bits
            input_scale = None if bits is None else bits.view(torch.float32)
            alpha[:] = kernel.checkpoints.nearest_storable(alpha[:1], input_scale)[1]
        shape, wanted = [layer.out_features, layer.in_features], [linear.out_features, linear.in_features]
        if shape != wanted:
            raise ValueError(f"the checkpoint's {self.name} holds {shape} weights, but the model's has {wanted}")
        if layer.bias is not None and linear.bias is None:
            raise ValueError(f"the checkpoint holds {self.name}.bias, but the model's layer has no bias")
        return layer

    def _from_state(self, linear: nn.Linear) -> Any:
        """As `save_pretrained` writes a layer that was put in a model by hand."""
        state = {}
        for key, file in self.files.items():
            with safe_open(file, "pt") as tensors:
                state[key.removeprefix(f"{self.name}.")] = tensors.get_tensor(key)
        options = "bias" in state, "input_global_scale_bits" in state, "cpu"
        layer = load("nvfp4").NVFP4Linear(linear.in_features, linear.out_features, *options)
        try:
            layer.load_state_dict(state)
        except RuntimeError as error:
            raise ValueError(f"the checkpoint's {self.name} does not load: {error}") from None
        return layer


def find_stored_layers(model: Any, files: Sequence[str], conversions: Sequence[Any]) -> dict[str, StoredLayer]:
    """By their names in the model. Those of a part that the model lacks, such as a head, are left out."""
    located = _locate(files)
    by_owner: dict[str, dict[str, str]] = defaultdict(dict)
    for key, file in located.items():
        for dot in re.finditer(r"\.", key):
            by_owner[key[: dot.start()]][key] = file
    # Matching leaves marks in a conversion.
    renamings = [each for each in copy.deepcopy(conversions) if isinstance(each, WeightRenaming)]
    converters = [each for each in copy.deepcopy(conversions) if isinstance(each, WeightConverter)]
    state, modules = model.state_dict(), dict(model.named_modules())

    def in_model(key: str) -> tuple[str, bool]:
        renamed, converted_by = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if renamed not in state and key in state:
            return key, False
        return renamed, converted_by is not None

    layers = {}
    signs = (match for key in located if (match := _SIGN.fullmatch(key)) and in_model(key)[0] not in state)
    for name, sign in {match[1]: match[0] for match in signs}.items():
        target, is_converted = in_model(f"{name}.weight")
        owner = target.removesuffix(".weight")
        if target in state and not is_converted and is_plain_linear(modules.get(owner)):
            renamed_keys = [rename_source_key(key, renamings, converters)[0] for key in by_owner[name]]
            layers[owner] = StoredLayer(name, by_owner[name], renamed_keys)
        elif holder := _holder(owner, modules, model.base_model_prefix):
            kind = type(modules[holder]).__name__
            what = "NVFP4 experts are not supported" if "expert" in name else "only a whole nn.Linear can be in NVFP4"
            raise ValueError(f"the checkpoint holds {sign}, for the model's {holder} ({kind}), and {what}")
    _check_ties(model.all_tied_weights_keys, layers, (in_model(key)[0] for key in located))
    return layers


def _check_ties(tied: Mapping[str, str], layers: Iterable[str], keys: Iterable[str]) -> None:
    """A layer in NVFP4 is untied, so what it was tied to needs weights of its own, or would get random ones."""
    packed = {f"{name}.weight" for name in layers}
    if not (broken := [pair for pair in tied.items() if not packed.isdisjoint(pair)]):
        return
    held = packed.union(keys)
    held |= {key for pair in tied.items() if packed.isdisjoint(pair) and not held.isdisjoint(pair) for key in pair}
    for pair in broken:
        for ours, other in (pair, pair[::-1]):
            if other not in held:
                raise ValueError(f"the checkpoint lacks {other}, and has {ours} in NVFP4, to which it cannot be tied")


def is_plain_linear(module: nn.Module | None) -> bool:
    return isinstance(module, nn.Linear) and type(module).forward is nn.Linear.forward


def _locate(files: Iterable[str]) -> dict[str, str]:
    located: dict[str, str] = {}
    for file in files:
        if file.endswith(".safetensors"):
            with safe_open(file, "pt") as tensors:
                located |= dict.fromkeys(tensors.keys(), file)
    return located


def _holder(name: str, modules: Mapping[str, nn.Module], base_prefix: str) -> str | None:
    """The module whose own parameters would go without these weights."""
    for spelling in (name, name.removeprefix(f"{base_prefix}."), f"{base_prefix}.{name}"):
        while spelling and spelling not in modules:
            spelling = spelling.rpartition(".")[0]
        if spelling and list(modules[spelling].parameters(recurse=False)):
            return spelling
    return None
