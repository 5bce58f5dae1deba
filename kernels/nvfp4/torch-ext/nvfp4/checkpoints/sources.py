"""Finding a layer's tensors in a mapping, behind a `safe_open` handle, or at a path."""

import os
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Protocol, runtime_checkable

import torch
from torch import Tensor

from .files import find_in_files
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
    fetch: Callable[[str], Tensor]
    if isinstance(checkpoint, Handle):
        fetch, metadata = partial(_from_handle, checkpoint), checkpoint.metadata() or {}
    elif isinstance(checkpoint, Mapping):
        fetch, metadata = checkpoint.__getitem__, {}
    else:
        raise TypeError(f"tensors must be a mapping, a path or a safe_open handle, got {type(checkpoint).__name__}")
    keys = checkpoint.keys()
    values = {key: fetch(key) for key in keys if isinstance(key, str) and key.startswith(prefix)}
    # None is how a module says that it has no bias.
    tensors = {key.removeprefix(prefix): _stored(key, value) for key, value in values.items() if value is not None}
    return Found(tensors, metadata, {})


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
