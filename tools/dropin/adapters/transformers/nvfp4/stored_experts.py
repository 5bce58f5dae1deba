"""A layer of experts that a checkpoint holds in NVFP4."""

import re
from typing import Any, NamedTuple

import torch
from safetensors import safe_open

from ....cached import load
from .experts import Form

# What follows the experts' name in a key: one expert's layer, stacked weights, or the state of an `NVFP4Experts`.
MEMBER = r"(?:\d+\.\w+\.)?\w+"
EXPERTS_KEY = re.compile(rf"(.*experts)\.{MEMBER}")


class StoredExperts(NamedTuple):
    name: str  # in the checkpoint
    files: dict[str, str]  # of each of its keys
    form: Form
    is_alone: bool  # no other key begins with its name

    def read(self, device: torch.device) -> Any:
        if f"{self.name}.up_alpha_bits" in self.files:
            return self._from_state(device)
        kernel, form = load("nvfp4"), self.form
        # A path lets the kernel read the config too, and only an expert at a time.
        source = next(iter(self.files.values())) if self.is_alone else _read(self.files)
        options = {"device": device, "num_experts": form.num_experts}
        experts = kernel.NVFP4Experts.from_checkpoint(source, self.name, form.activation, form.limit, **options)
        for field in ("hidden_size", "intermediate_size", "gated"):
            if (found := getattr(experts, field)) != (wanted := getattr(form, field)):
                raise ValueError(f"the checkpoint's {self.name} has {field}={found}, but the model's has {wanted}")
        for bits in (experts.up_alpha_bits, experts.down_alpha_bits):
            # As for a linear layer, so that saving loses no bit.
            alphas = bits.view(torch.float32).cpu().view(-1, 1)
            storable = torch.cat([kernel.checkpoints.nearest_storable(alpha, None)[1] for alpha in alphas])
            bits.copy_(storable.view(torch.int32).view_as(bits))
        return experts

    def _from_state(self, device: torch.device) -> Any:
        experts = load("nvfp4").NVFP4Experts(*self.form, device=device)
        load_own_state(experts, self.name, self.files)
        return experts


def load_own_state(module: torch.nn.Module, name: str, files: dict[str, str]) -> None:
    """As `save_pretrained` writes a module that was put in a model by hand."""
    try:
        module.load_state_dict({key.removeprefix(f"{name}."): tensor for key, tensor in _read(files).items()})
    except RuntimeError as error:
        raise ValueError(f"the checkpoint's {name} does not load: {error}") from None


def _read(files: dict[str, str]) -> dict[str, torch.Tensor]:
    state: dict[str, torch.Tensor] = {}
    for file in set(files.values()):
        with safe_open(file, "pt") as tensors:
            state |= {key: tensors.get_tensor(key) for key in files if files[key] == file}
    return state
