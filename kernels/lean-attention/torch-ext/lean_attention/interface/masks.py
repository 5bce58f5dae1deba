"""Masks for what Transformers says in other ways. A mask is bool, with True for the keys seen, or is added."""

import torch
from torch import Tensor

Window = tuple[int, int]  # the keys seen before and after a query's own, or -1 for all


def window_of(sliding_window: int | tuple[int, int] | None, is_causal: bool) -> Window:
    """A number counts the query's own key; a pair is FlashAttention's, and does not."""
    if sliding_window is None:
        left, right = -1, -1
    elif isinstance(sliding_window, (tuple, list)):
        left, right = sliding_window
    elif sliding_window >= 1:
        left, right = sliding_window - 1, sliding_window - 1
    else:
        raise ValueError(f"sliding_window must be at least 1, got {sliding_window}")
    return left, 0 if is_causal else right


def key_ranges(positions: Tensor, first: Tensor, stop: Tensor, window: Window) -> tuple[Tensor, Tensor]:
    """Narrow each query's keys, from `first` to before `stop`, to the window around its position."""
    left, right = window
    if left >= 0:
        first = torch.maximum(first, positions - left)
    if right >= 0:
        stop = torch.minimum(stop, positions + (right + 1))
    return first, torch.maximum(stop, first)


def range_mask(first: Tensor, stop: Tensor, tokens: int) -> Tensor:
    keys = torch.arange(tokens, device=first.device)
    return ((keys >= first[:, None]) & (keys < stop[:, None]))[None, None]


def window_mask(queries: int, tokens: int, window: Window, device: torch.device) -> Tensor:
    """The queries are the last tokens."""
    positions = torch.arange(tokens - queries, tokens, device=device)
    whole = torch.zeros_like(positions), torch.full_like(positions, tokens)
    return range_mask(*key_ranges(positions, *whole, window), tokens)


def both(mask: Tensor | None, other: Tensor) -> Tensor:
    """One mask that does what two do."""
    if mask is None:
        return other
    if mask.dtype != torch.bool:
        return mask + other if other.dtype != torch.bool else both(other, mask)
    # The least finite value keeps a row of padding, which sees nothing, from becoming NaN.
    return mask & other if other.dtype == torch.bool else other.where(mask, torch.finfo(other.dtype).min)
