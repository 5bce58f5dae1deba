"""The gates of vsa's coarse branch: checking a checkpoint's `to_gate_compress` weights, and making layers of them."""

import os
import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..changes import Changes
from .origin import GATE, gates_at, gates_in, gates_of_origin

# Writers put the layer on the block or in its attention, and some put the model's own name before every key.
_KEY = re.compile(rf"(?:.*\.)?((?:vace_)?blocks\.\d+)\.(?:attn1\.|self_attn\.)?{GATE}\.(weight|bias)")


class Gate(nn.Linear):
    def forward(self, input: Tensor) -> Tensor:
        # Offloading that was set up before the patch does not know this layer. Otherwise nothing is copied.
        return nn.functional.linear(input, self.weight.to(input), self.bias.to(input))


def check_source(source: Any) -> None:
    if source is not None and not isinstance(source, (str, os.PathLike, Mapping)):
        raise TypeError(f"gates must be a path, a cached Hub repository or a state dict, got {type(source).__name__}")


def install(name: str, transformer: nn.Module, blocks: dict[str, Any], changes: Changes, source: Any) -> bool:
    """Give every block a gate or none, and say which. On the block, it is saved under the key that FastVideo reads."""
    if source is None and all(hasattr(block, GATE) for block in blocks.values()):
        return True
    if source is None and all(block in changes.kept for block in blocks.values()):
        layers = {block_name: changes.kept[block] for block_name, block in blocks.items()}  # trained since, perhaps
    else:
        tensors = gates_of_origin(transformer) if source is None else _read(source, transformer)
        if tensors is None:
            changes.leave(
                f"{name}.{GATE}".lstrip("."),
                "the checkpoint that the model came from was not found; name it in gates=, or pass gates={} for none",
            )
        layers = _layers(tensors, blocks) if tensors else dict.fromkeys(blocks)
    for block_name, block in blocks.items():
        changes.kept[block] = layers[block_name]
        if layers[block_name] is not None:
            changes.set(block, GATE, layers[block_name])
            changes.undos.append(partial(_keep_for_next_patch, changes.kept, block))
    return None not in layers.values()


def _keep_for_next_patch(kept: dict[Any, Any], block: nn.Module) -> None:
    """As it is by now: LoRA or a quantiser may have put another layer in its place."""
    kept[block] = getattr(block, GATE, None)


def _read(source: Any, transformer: nn.Module) -> dict[str, Tensor]:
    if not isinstance(source, Mapping):
        return gates_at(source, transformer)
    tensors = gates_in(source)
    if source and not tensors:
        raise ValueError(f"gates must have keys with {GATE}, got {len(source)} others, such as {next(iter(source))!r}")
    return tensors


def _layers(tensors: dict[str, Tensor], blocks: dict[str, Any]) -> dict[str, Any]:
    states: dict[str, dict[str, Tensor]] = {name: {} for name in blocks}
    for key, tensor in tensors.items():
        match = _KEY.fullmatch(key)
        if not match or match[1] not in blocks:
            raise ValueError(f"gates has {key}, which is not the weight or bias of a block that runs on vsa")
        block_name, kind = match.groups()
        if kind in states[block_name]:
            raise ValueError(f"gates has {block_name}.{GATE}.{kind} twice, the second time as {key}")
        _check_tensor(key, tensor, [blocks[block_name].attn1.inner_dim] * (2 if kind == "weight" else 1))
        states[block_name][kind] = tensor
    missing = [f"{name}.{GATE}.{kind}" for name in blocks for kind in ("weight", "bias") if kind not in states[name]]
    if missing:
        others = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise ValueError(f"gates must cover every block, but lacks {missing[0]}{others}")
    return {name: _layer(states[name], block) for name, block in blocks.items()}


def _check_tensor(key: str, tensor: Any, shape: list[int]) -> None:
    if not isinstance(tensor, Tensor) or not tensor.is_floating_point():
        raise TypeError(f"{key} must be a floating-point tensor, got {getattr(tensor, 'dtype', type(tensor).__name__)}")
    if list(tensor.shape) != shape:
        raise ValueError(f"{key} must have shape {shape}, got {list(tensor.shape)}")
    if tensor.is_meta:
        raise ValueError(f"{key} must hold values, got a tensor on meta")


@torch.inference_mode(False)  # or a model that was patched in that mode could never train
def _layer(state: dict[str, Tensor], block: Any) -> Gate:
    like = block.attn1.norm_q.weight  # which, unlike the projections, no quantiser or layerwise cast touches
    device = torch.device("cpu") if like.is_meta else like.device
    layer = Gate(len(state["bias"]), len(state["bias"]), device="meta")
    copies = {kind: tensor.detach().to(device, like.dtype, copy=True).contiguous() for kind, tensor in state.items()}
    layer.load_state_dict(copies, assign=True)
    return layer.requires_grad_(like.requires_grad).train(block.training)
