"""The grid of a call's tokens, which travels to the blocks with that call's rotary embedding.

Kept on the model instead, it would be overwritten by another thread, or by a second forward pass before gradient
checkpointing had repeated the first.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor


@dataclass
class RotaryOnGrid:
    """To any other code it is still the pair `(cos, sin)`. Offloading would rebuild a tuple, and lose the grid."""

    cos: Tensor
    sin: Tensor
    grid: tuple[int, int, int]

    def __iter__(self) -> Iterator[Tensor]:
        return iter((self.cos, self.sin))

    def __getitem__(self, index: int) -> Tensor:
        return (self.cos, self.sin)[index]

    def __len__(self) -> int:
        return 2

    def to(self, *args: Any, **kwargs: Any) -> "RotaryOnGrid":
        """How accelerate moves an argument to a block's device."""
        return RotaryOnGrid(self.cos.to(*args, **kwargs), self.sin.to(*args, **kwargs), self.grid)


def attach_grid(rope: Any, inputs: tuple[Tensor, ...], output: Iterable[Tensor]) -> RotaryOnGrid | None:
    """A forward hook for `rope`, whose input is the latent, [batch, channels, frames, height, width]."""
    if not inputs:  # named by keyword, as no model of diffusers does
        return None
    (frames, height, width), patch = inputs[0].shape[2:], rope.patch_size
    cos, sin = output
    return RotaryOnGrid(cos, sin, (frames // patch[0], height // patch[1], width // patch[2]))
