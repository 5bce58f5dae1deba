"""A step's metadata in plain torch, on any device."""

import torch
from torch import Tensor

from ..operands import BOOL, INDICES, check_covers, check_input, checked_count
from .keys import PAD_SLOT_ID, SconvDecodeMetadata, SconvExtendMetadata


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
    check_input("query_start_loc", query_start_loc, (B + 1,), INDICES, safe_idx.device)
    cu = query_start_loc.long().contiguous()
    started = torch.searchsorted(cu, torch.arange(T, device=cu.device), right=True, out_int32=True)
    return {"cache_mask": cache_mask, "safe_idx": safe_idx, "cu": cu, "si": started.clamp(max=B) - 1}


def _describe_slots(batch: int, cache_indices: Tensor, has_initial_state: Tensor) -> tuple[Tensor, Tensor]:
    check_covers("cache_indices", cache_indices, batch, INDICES)
    check_covers("has_initial_state", has_initial_state, batch, BOOL, cache_indices.device)
    slots = cache_indices[:batch]
    return (has_initial_state[:batch] & (slots != PAD_SLOT_ID))[:, None, None], slots.clamp(min=0).long()
