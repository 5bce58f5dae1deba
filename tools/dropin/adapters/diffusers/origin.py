"""Which checkpoint holds a model's gates.

diffusers records the name that a model was loaded from, but not the subfolder, variant or revision. Wan 2.2 keeps two
transformers under one name. So the checkpoints under a name are told apart by comparing their weights with the model's.
"""

import math
import os
import pickle
from collections.abc import Mapping
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor, nn

from .checkpoints import Checkpoint, checkpoints_at

GATE = "to_gate_compress"

# Relative to a tensor's largest value: more than casts between 16 and 32 bits can change it.
_ROUNDING = 2**-7
_UNREADABLE = (OSError, KeyError, TypeError, ValueError, RuntimeError, EOFError, SafetensorError, pickle.PickleError)


def gates_in(checkpoint: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {key: checkpoint[key] for key in checkpoint if GATE in str(key)}


def gates_of_origin(transformer: Any) -> dict[str, Tensor] | None:
    """Those of the checkpoint that it was loaded from, which may have none. None if that cannot be found."""
    name = getattr(transformer, "config", {}).get("_name_or_path")
    # A broken download of something else does not matter, and the model's own checkpoint was readable.
    checkpoints = [checkpoint for checkpoint in checkpoints_at(name) if _is_readable(checkpoint)] if name else []
    if closest := _closest(checkpoints, transformer):
        return _common_gates(closest)
    if gated := [checkpoint for checkpoint in checkpoints if _has_gates(checkpoint)]:
        raise ValueError(
            f"{gated[0].path} has gates, but the model's weights are not that checkpoint's; "
            "pass it as gates= to use them, or gates={} for none"
        )
    return None


def gates_at(name: str | os.PathLike[str], transformer: nn.Module) -> dict[str, Tensor]:
    """Those that the user named. They need not have been saved with this model's weights."""
    checkpoints = checkpoints_at(name) if os.fspath(name) else []
    if not checkpoints:
        raise FileNotFoundError(
            "gates must name a file, or a folder or cached Hub repository with diffusion_pytorch_model files, "
            f"got {os.fspath(name)!r}"
        )
    gated = [checkpoint for checkpoint in checkpoints if _has_gates(checkpoint)]
    if not gated:
        raise ValueError(f"gates must name a checkpoint with {GATE} weights, got {os.fspath(name)!r}")
    return _common_gates(_closest(gated, transformer) or gated)


def _is_readable(checkpoint: Checkpoint) -> bool:
    try:
        return len(checkpoint) > 0
    except _UNREADABLE:
        return False


def _has_gates(checkpoint: Checkpoint) -> bool:
    try:
        return any(GATE in str(key) for key in checkpoint)
    except _UNREADABLE as error:
        raise ValueError(f"gates cannot be read from {checkpoint.path}: {error!r}") from error


def _read_gates(checkpoint: Checkpoint) -> dict[str, Tensor]:
    try:
        return gates_in(checkpoint)
    except _UNREADABLE as error:
        raise ValueError(f"gates cannot be read from {checkpoint.path}: {error!r}") from error


def _closest(checkpoints: list[Checkpoint], transformer: nn.Module) -> list[Checkpoint]:
    """Those that hold the model's weights, judged by its modulation tables, which LoRA and quantisers leave alone."""
    tables = {key: table for key, table in transformer.named_parameters() if key.endswith("scale_shift_table")}
    distances = [_distance_from(checkpoint, tables) for checkpoint in checkpoints]
    least = min([_ROUNDING, *distances])
    return [checkpoint for checkpoint, distance in zip(checkpoints, distances, strict=True) if distance <= least]


def _distance_from(checkpoint: Checkpoint, tables: Mapping[str, Tensor]) -> float:
    try:
        return max((_distance(checkpoint[key], table) for key, table in tables.items()), default=math.inf)
    except _UNREADABLE:
        return math.inf


def _distance(stored: Tensor, tensor: Tensor) -> float:
    if stored.shape != tensor.shape:
        return math.inf
    if tensor.is_meta or hasattr(tensor, "device_mesh"):  # offloaded or sharded, so its values are not at hand
        return 0
    stored, tensor = stored.to(tensor.dtype).float().cpu(), tensor.detach().float().cpu()
    return float((stored - tensor).abs().max() / tensor.abs().max().clamp(min=torch.finfo().tiny))


def _common_gates(checkpoints: list[Checkpoint]) -> dict[str, Tensor]:
    first, *others = checkpoints
    gates = _read_gates(first)
    for other in others:
        theirs = _read_gates(other)
        if theirs.keys() != gates.keys() or any(_distance(theirs[key], gates[key]) > _ROUNDING for key in gates):
            raise ValueError(
                f"{first.path} and {other.path} fit the model equally, but have different gates; "
                "pass the right one as gates=, or gates={} for none"
            )
    return gates
