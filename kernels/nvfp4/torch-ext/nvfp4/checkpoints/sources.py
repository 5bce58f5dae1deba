"""Finding a layer's tensors in a mapping, behind a `safe_open` handle, or at a path."""

import os
from collections.abc import Callable, Container, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from .files import find_in_files, keys_in_files
from .stored import Found, Stored


@runtime_checkable
class Handle(Protocol):
    """What `safetensors.safe_open` returns."""

    def keys(self) -> Iterable[str]: ...

    def get_tensor(self, key: str, /) -> Tensor: ...

    def metadata(self) -> Mapping[str, str] | None: ...


Checkpoint = Mapping[str, Tensor] | Handle | str | os.PathLike


def find(checkpoint: Checkpoint, prefix: str) -> Found:
    if isinstance(checkpoint, (str, os.PathLike)):
        return find_in_files(Path(checkpoint), prefix)
    keys = keys_under(checkpoint, prefix)
    return finder(checkpoint, prefix, keys)("", keys)


def keys_under(checkpoint: Checkpoint, prefix: str) -> list[str]:
    """The rest of each key that begins with `prefix`."""
    keys: Iterable[object]
    if isinstance(checkpoint, (str, os.PathLike)):
        keys = keys_in_files(Path(checkpoint), prefix)
    elif isinstance(checkpoint, (Handle, Mapping)):
        keys = checkpoint.keys()
    else:
        raise TypeError(f"tensors must be a mapping, a path or a safe_open handle, got {type(checkpoint).__name__}")
    return [key.removeprefix(prefix) for key in keys if isinstance(key, str) and key.startswith(prefix)]


def finder(checkpoint: Checkpoint, prefix: str, wanted: Container[str]) -> Callable[[str, Iterable[str]], Found]:
    """Finds any of the layers under `prefix`, given the rest of its own prefix, and its keys among `wanted`.

    A handle or a mapping may load what it is asked for, so it is asked for one layer at a time.
    """
    if isinstance(checkpoint, (str, os.PathLike)):
        found = find_in_files(Path(checkpoint), prefix, wanted)
        return lambda layer, keys: found._replace(tensors={key.removeprefix(layer): found.tensors[key] for key in keys})
    fetch: Callable[[str], Tensor]
    if isinstance(checkpoint, Handle):
        fetch, metadata = partial(_from_handle, checkpoint), checkpoint.metadata() or {}
    else:
        fetch, metadata = checkpoint.__getitem__, {}

    def find_layer(layer: str, keys: Iterable[str]) -> Found:
        # None is how a module says that it has no bias.
        values = {key: value for key in keys if (value := fetch(prefix + key)) is not None}
        return Found({key.removeprefix(layer): _stored(prefix + key, values[key]) for key in values}, metadata, {})

    return find_layer


def _from_handle(handle: Handle, key: str) -> Tensor:
    advice = f'tensors must be a handle from safe_open(file, "pt"), but reading {key} gave'
    try:
        tensor = handle.get_tensor(key)
    except (AttributeError, TypeError) as error:  # NumPy has no e4m3
        raise TypeError(f"{advice} {error!r}") from error
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{advice} a {type(tensor).__name__}")
    return tensor


def _stored(key: str, value: object) -> Stored:
    if isinstance(value, float):
        value = torch.tensor(value, dtype=torch.float64, device="cpu")
    if not isinstance(value, Tensor):
        raise TypeError(f"{key} must be a tensor, got {type(value).__name__}")
    if value.is_meta:
        raise ValueError(f"{key} is on the meta device, so it has no values")
    tensor = value.detach()
    # Bytes first: torch cannot copy every narrow type.
    flat = (tensor.view(torch.uint8) if tensor.itemsize == 1 else tensor).contiguous().view(-1)
    flat = flat.as_strided(flat.shape, (1,)).view(torch.uint8)
    return Stored(key, tensor.dtype, tuple(tensor.shape), tensor.device, lambda start, stop: flat[start:stop], True)
