"""The keys that each query token sees, as flash-mla's indices into a cache with one page for each request.

A mask becomes indices too. Only by waiting for the device could the host know that it is plain left padding, and not
a prompt padded on the right, a window or a tree of drafts.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary


class Keys(NamedTuple):
    slots: Tensor  # int32 [batch, tokens, most keys], negative for none
    counts: Tensor | None  # int32 [batch]: the leading slots that matter


# A mask -> the last layer that used it, what its keys depend on, and the keys.
_CONVERTED = WeakTensorKeyDictionary()


def listed_keys(indices: Tensor, length: int) -> Keys:
    """From DSA's indices, which count within each request."""
    indices = indices.int().contiguous()
    if indices.shape[0] == 1:
        return Keys(indices, None)
    return Keys(_slots(indices, (indices >= 0) & (indices < length), length), None)


def unfit_mask(mask: Any, batch: int, tokens: int, length: int) -> str | None:
    if not isinstance(mask, Tensor) or mask.dtype != torch.bool:
        return f"its mask is {getattr(mask, 'dtype', type(mask).__name__)}, not torch.bool"
    if mask.ndim == 2 and tokens == 1 and mask.shape[0] == batch and 0 < mask.shape[1] <= length:
        return None  # FlashAttention's, of the leading keys
    if mask.ndim == 4 and mask.shape[1] == 1 and mask.shape[3] == length:
        is_broadcast = (mask.shape[0] == batch or mask.shape[0] == 1) and (
            mask.shape[2] == tokens or mask.shape[2] == 1
        )
        if is_broadcast:
            return None
    return "its mask is not one row of keys for each token"


def visible_keys(mask: Tensor, batch: int, tokens: int, length: int, layer: int) -> Keys:
    """Layers share the work within a forward pass. The next pass starts afresh, since a mask may be refilled."""
    if torch.compiler.is_compiling():
        return _convert(mask, batch, tokens, length)
    inputs = (batch, tokens, length, None if mask.is_inference() else mask._version)
    last_layer, last_inputs, keys = _CONVERTED.get(mask, (layer, None, None))
    if last_layer >= layer or last_inputs != inputs:
        keys = _convert(mask, batch, tokens, length)
    _CONVERTED[mask] = (layer, inputs, keys)
    return keys


def _convert(mask: Tensor, batch: int, tokens: int, length: int) -> Keys:
    """Each request's list runs from its first visible key to its last, so padding and unused cache cost nothing."""
    width = mask.shape[-1]
    visible = (mask[:, None] if mask.ndim == 2 else mask[:, 0]).expand(batch, tokens, width)
    positions = torch.arange(width, dtype=torch.int32, device=mask.device)
    first = torch.where(visible, positions, width).amin(dim=(1, 2))
    stop = torch.where(visible, positions + 1, 0).amax(dim=(1, 2))
    shifted = (positions + first[:, None, None]).clamp_max(width - 1)
    is_seen = visible.gather(2, shifted.long().expand(batch, tokens, width))
    return Keys(_slots(shifted, is_seen, length).contiguous(), stop - first)


def _slots(positions: Tensor, is_seen: Tensor, length: int) -> Tensor:
    requests = torch.arange(positions.shape[0], dtype=torch.int32, device=positions.device)
    return torch.where(is_seen, positions + (requests * length)[:, None, None], -1)
