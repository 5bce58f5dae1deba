"""What a step's metadata holds, and its unfused forms, which are plain torch and run on any device."""

from typing import TypedDict

import torch
from torch import Tensor

from ._runtime import check_strided
from .operands import BOOL, INDICES, check_covers, checked_count

PAD_SLOT_ID = -1


class SconvDecodeMetadata(TypedDict):
    """The arguments of `causal_conv1d` that describe the batch."""

    cache_mask: Tensor  # bool [B, 1, 1]: the sequence has a history, and is not padding
    safe_idx: Tensor  # int64 [B]: its slot, or 0 for padding
    cu: Tensor  # int64 [B + 1]: the running total of the lengths, from 0
    si: Tensor  # int32 [T]: each token's sequence


class SconvExtendMetadata(SconvDecodeMetadata):
    """The same keys, for sequences of any lengths."""


class SconvMetadataOut(SconvDecodeMetadata):
    """All that a fused call fills."""

    query_start_loc: Tensor  # int32 [B + 1], equal to `cu`
    has_initial_state: Tensor  # bool [B]


def precompute_helion_decode_metadata(
    B: int, W: int, cache_indices: Tensor, has_initial_state: Tensor
) -> SconvDecodeMetadata:
    """The metadata of `B` sequences of one token each. `W` is ignored."""
    B = checked_count("B", B)
    cache_mask, safe_idx = _describe_slots(B, cache_indices, has_initial_state)
    cu = torch.arange(B + 1, dtype=torch.int64, device=safe_idx.device)
    return {"cache_mask": cache_mask, "safe_idx": safe_idx, "cu": cu, "si": cu[:B].int()}


def precompute_helion_extend_metadata(
    B: int, T: int, W: int, cache_indices: Tensor, has_initial_state: Tensor, query_start_loc: Tensor
) -> SconvExtendMetadata:
    """The metadata of `B` sequences packed into `T` tokens, whose surplus joins the last sequence. `W` is ignored."""
    B, T = checked_count("B", B), checked_count("T", T)
    cache_mask, safe_idx = _describe_slots(B, cache_indices, has_initial_state)
    check_strided("query_start_loc", query_start_loc, (B + 1,), INDICES, safe_idx.device)
    cu = query_start_loc.long().contiguous()
    started = torch.searchsorted(cu, torch.arange(T, device=cu.device), right=True, out_int32=True)
    return {"cache_mask": cache_mask, "safe_idx": safe_idx, "cu": cu, "si": started.clamp(max=B) - 1}


def _describe_slots(batch: int, cache_indices: Tensor, has_initial_state: Tensor) -> tuple[Tensor, Tensor]:
    check_covers("cache_indices", cache_indices, batch, INDICES)
    check_covers("has_initial_state", has_initial_state, batch, BOOL, cache_indices.device)
    slots = cache_indices[:batch]
    return (has_initial_state[:batch] & (slots != PAD_SLOT_ID))[:, None, None], slots.clamp(min=0).long()
