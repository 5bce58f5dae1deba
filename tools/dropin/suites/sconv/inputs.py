"""Tensors for the short convolution, with NaN wherever a call must not look."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

# "sliced" tensors are parts of wider ones, and "reversed" ones have their first dimension innermost.
Layout = Literal["contiguous", "sliced", "reversed"]


def laid_out(values: Tensor, layout: Layout) -> Tensor:
    if layout == "contiguous":
        return values
    if layout == "reversed" and values.ndim > 1:
        order = list(reversed(range(values.ndim)))
        return values.permute(order).contiguous().permute(order)
    filler = torch.nan if values.is_floating_point() else 1
    if values.ndim == 1:
        return values.new_full((len(values), 2), filler)[:, 0].copy_(values)
    return values.new_full((*values.shape[:-1], values.shape[-1] + 16), filler)[..., 16:].copy_(values)


@dataclass(frozen=True, kw_only=True)
class Layer:
    """One convolution of a model, as a server holds it."""

    channels: int = 48
    width: int = 4
    dtype: torch.dtype = torch.bfloat16
    index_dtype: torch.dtype = torch.int32
    layout: Layout = "contiguous"
    # Whether a quarter of the rows are padding, and another quarter have no history.
    irregular: bool = True
    slots: int | None = None  # in the cache; by default just over two for each row

    def draw(self, *shape: int) -> Tensor:
        return laid_out(torch.randn(shape, dtype=self.dtype), self.layout)

    def indices(self, values: Tensor) -> Tensor:
        return laid_out(values.to(self.index_dtype), self.layout)

    def flags(self, values: Tensor) -> Tensor:
        return laid_out(values, self.layout)

    def draw_rows(self, batch: int) -> tuple[Tensor, Tensor, Tensor]:
        """Each row's slot, whether it has a history, and a second slot that no other row has."""
        slots, spare_slots = torch.randperm(self._slots(batch))[: 2 * batch].view(2, batch)
        kinds = torch.randperm(batch) % 4 if self.irregular else torch.zeros(batch)
        # Half of the padded rows claim a history.
        return slots.masked_fill(kinds == 3, -1), (kinds != 1) & ((kinds != 3) | (slots % 2 == 0)), spare_slots

    def draw_cache(self, slots: Tensor, has_history: Tensor | bool = True) -> Tensor:
        """Only the slots of unpadded rows with a history hold numbers."""
        cache = self.draw(self._slots(len(slots)), self.width - 1, self.channels)
        is_stale = torch.ones(len(cache), dtype=torch.bool)
        is_stale[slots[(slots >= 0) & has_history]] = False
        return cache.masked_fill_(is_stale[:, None, None], torch.nan)

    def _slots(self, batch: int) -> int:
        return self.slots or 2 * batch + 1
