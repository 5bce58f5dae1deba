"""What every kind of checkpoint is reduced to."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Stored(NamedTuple):
    """A tensor that may still be in its file. `read(start, stop)` gives that range of its bytes, flat."""

    key: str
    dtype: torch.dtype
    shape: tuple[int, ...]
    device: torch.device
    read: Callable[[int, int], Tensor]
    in_memory: bool

    def whole(self) -> Tensor:
        size = torch.Size(self.shape).numel() * self.dtype.itemsize
        return self.read(0, size).view(self.dtype).view(self.shape)

    def rows(self, start: int, stop: int, width: int) -> Tensor:
        return self.read(start * width, stop * width).view(stop - start, width)


class Found(NamedTuple):
    """The tensors under a layer's name, by the rest of their keys, and what their files say about them."""

    tensors: dict[str, Stored]
    metadata: Mapping[str, str]
    config: Mapping[str, Any]
