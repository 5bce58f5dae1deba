"""The layers that a checkpoint holds in NVFP4. The kernel reads them, and Transformers all else."""

import copy
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from safetensors import safe_open
from torch import nn
from transformers.core_model_loading import WeightConverter, WeightRenaming, apply_renamings, rename_source_key

from ....cached import load
from .experts import find_experts, form_of
from .stored_experts import EXPERTS_KEY, MEMBER, StoredExperts, load_own_state

# Experts that are one parameter have their scales beside it, as in `gate_up_proj_weight_scale`.
_SIGN = re.compile(r"(.+)[._](weight_packed|weight_scale|weight_scale_2|weight_global_scale|alpha_bits)")


class StoredLayer(NamedTuple):
    name: str  # in the checkpoint
    files: dict[str, str]  # of each of its keys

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
        options = (f"{self.name}.{part}" in self.files for part in ("bias", "input_global_scale_bits"))
        layer = load("nvfp4").NVFP4Linear(linear.in_features, linear.out_features, *options, "cpu")
        load_own_state(layer, self.name, self.files)
        return layer


class Stored(NamedTuple):
    """By their names in the model."""

    layers: dict[str, StoredLayer]
    experts: dict[str, StoredExperts]
    # Matches their keys as Transformers would report them.
    reported_keys: str


def find_stored(model: Any, files: Sequence[str], conversions: Sequence[Any]) -> Stored:
    """Those of a part that the model lacks, such as a head, are left out."""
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

    def is_loaded_outside(key: str, owner: str) -> bool:
        target = in_model(key)[0]
        return target in state and not target.startswith(f"{owner}.")

    layers, experts, reported = {}, {}, []
    stacks = find_experts(model)
    signs = {key: match[1] for key in located if (match := _SIGN.fullmatch(key))}
    for name, sign in {match[1]: key for key in signs if (match := EXPERTS_KEY.fullmatch(key))}.items():
        renamed = apply_renamings(f"{name}.", renamings).removesuffix(".")
        owner = next((each for each in _spellings(renamed, model.base_model_prefix) if each in stacks), None)
        if owner is None or in_model(sign)[0] in state:
            continue
        if isinstance(form := form_of(stacks[owner]), str):
            raise ValueError(f"the checkpoint holds {sign}, but the model's {owner} cannot be in NVFP4: {form}")
        keys = by_owner[name]
        # Laguna keeps its router's bias among them.
        own = {key: file for key, file in keys.items() if not is_loaded_outside(key, owner)}
        experts[owner] = StoredExperts(name, own, form, is_alone=len(own) == len(keys))
        for key in own:
            signs.pop(key, None)
        reported.append(rf"{re.escape(renamed)}\.{MEMBER}")
    for name, sign in {name: key for key, name in signs.items() if in_model(key)[0] not in state}.items():
        target, is_converted = in_model(f"{name}.weight")
        owner = target.removesuffix(".weight")
        if target in state and not is_converted and is_plain_linear(modules.get(owner)):
            layers[owner] = StoredLayer(name, by_owner[name])
            reported += [re.escape(rename_source_key(key, renamings, converters)[0]) for key in by_owner[name]]
        elif holder := _holder(owner, modules, model.base_model_prefix):
            kind = type(modules[holder]).__name__
            what = "its experts must each be a layer" if holder in stacks else "only a whole nn.Linear can be in NVFP4"
            raise ValueError(f"the checkpoint holds {sign}, for the model's {holder} ({kind}), and {what}")
    placed = {key for layer in layers.values() for key in layer.files}
    if strays := [key for key in signs if "expert" in key and key not in placed]:
        # They may belong to a layer that the model lacks. If not, its experts would get random weights.
        filled = {in_model(key)[0].rpartition(".")[0] for key in located}
        if empty := [name for name in stacks if name not in experts and name not in filled]:
            raise ValueError(f"the checkpoint holds {strays[0]}, which fits no module, and nothing for {empty[0]}")
    _check_ties(model.all_tied_weights_keys, layers, (in_model(key)[0] for key in located))
    # One pattern with the experts first, or searching it for each of their 100,000 keys would take minutes.
    return Stored(layers, experts, rf"(?:^|\.)(?:{'|'.join(reported)})$")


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


def _spellings(name: str, base_prefix: str) -> tuple[str, str, str]:
    return name, name.removeprefix(f"{base_prefix}."), f"{base_prefix}.{name}"


def _holder(name: str, modules: Mapping[str, nn.Module], base_prefix: str) -> str | None:
    """The module whose own parameters would go without these weights."""
    for spelling in _spellings(name, base_prefix):
        while spelling and spelling not in modules:
            spelling = spelling.rpartition(".")[0]
        if spelling and list(modules[spelling].parameters(recurse=False)):
            return spelling
    return None
