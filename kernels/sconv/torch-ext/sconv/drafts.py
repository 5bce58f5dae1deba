"""The windows of speculative decoding, in which each sequence has the same number of draft tokens."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided, check_tensor
from .operands import BOOL, INDICES, check_cache, check_covers, checked_count
from .shared.windows import save_draft_windows, store_accepted_windows


def save_intermediate_conv_windows(
    sconv_cache: Tensor,
    hidden_states: Tensor,
    cache_indices: Tensor,
    intermediate_out: Tensor,
    batch_size: int,
    draft_token_num: int,
) -> None:
    """Set `intermediate_out[b, t]` to what sequence b's slot would hold after t + 1 drafts. The cache is only read.

    Args:
        hidden_states: [batch_size, >= draft_token_num, D] in the cache's dtype, or that flattened to two dimensions.
        cache_indices: int32 or int64 [>= batch_size]. A padded row, marked -1, writes nothing.
        intermediate_out: [>= batch_size, draft_token_num, W - 1, D] in the cache's dtype.

    The three tensors of D channels must be contiguous in that dimension.
    """
    batch, count = checked_count("batch_size", batch_size), checked_count("draft_token_num", draft_token_num)
    check_cache(sconv_cache)
    (_, kept, channels), dtypes, device = sconv_cache.shape, (sconv_cache.dtype,), sconv_cache.device
    if batch == 0 or count == 0 or kept == 0:
        return
    drafts = _by_sequence(hidden_states, sconv_cache, batch, count)
    check_tensor("sconv_cache", sconv_cache, sconv_cache.shape, dtypes)
    check_tensor("hidden_states", hidden_states, hidden_states.shape, dtypes)
    check_covers("cache_indices", cache_indices, batch, INDICES, device)
    check_tensor("intermediate_out", intermediate_out, ("rows", count, kept, channels), dtypes, device)
    if intermediate_out.shape[0] < batch:
        raise ValueError(f"intermediate_out must have at least {batch} rows, got shape {list(intermediate_out.shape)}")
    ops.save_draft_windows.default(drafts, sconv_cache, cache_indices, intermediate_out)


def fused_draft_extend_sconv_cache(
    hidden_states: Tensor,
    sconv_cache: Tensor,
    cache_indices: Tensor,
    num_accept_tokens: Tensor,
    draft_token_num: int,
    do_tracking: bool = False,
    crossed: Tensor | None = None,
    track_step: Tensor | None = None,
    mamba_track_indices: Tensor | None = None,
) -> None:
    """Advance each sequence's slot by its accepted drafts.

    Args:
        hidden_states: [B, draft_token_num, D] in the cache's dtype, or that flattened to two dimensions.
        cache_indices: int32 or int64 [B]. A padded row, marked -1, writes nothing.
        num_accept_tokens: int32 or int64 [>= B], at most `draft_token_num`. A row with a negative count writes nothing.
        do_tracking: where bool `crossed[b]` holds, also store the window after `track_step[b]` drafts in slot
            `mamba_track_indices[b]`. All three are then needed, with at least B entries.
    """
    count = checked_count("draft_token_num", draft_token_num)
    check_cache(sconv_cache)
    device = sconv_cache.device
    check_strided("cache_indices", cache_indices, ("B",), INDICES, device)
    batch = cache_indices.shape[0]
    drafts = _by_sequence(hidden_states, sconv_cache, batch, count)
    if drafts.shape[1] != count:
        shape = list(hidden_states.shape)
        raise ValueError(f"hidden_states must have {count} tokens for each of {batch} sequences, got shape {shape}")
    check_covers("num_accept_tokens", num_accept_tokens, batch, INDICES, device)
    if do_tracking:
        check_covers("crossed", crossed, batch, BOOL, device)
        check_covers("track_step", track_step, batch, INDICES, device)
        check_covers("mamba_track_indices", mamba_track_indices, batch, INDICES, device)
    tracking = (crossed, track_step, mamba_track_indices) if do_tracking else (None, None, None)
    ops.store_accepted_windows.default(drafts, sconv_cache, cache_indices, num_accept_tokens, *tracking)


def _by_sequence(hidden_states: Tensor, cache: Tensor, batch: int, count: int) -> Tensor:
    """A view [batch, >= count, D]."""
    is_flat = isinstance(hidden_states, Tensor) and hidden_states.ndim == 2
    leading: tuple[int | str, ...] = ("T",) if is_flat else (batch, "N")
    check_strided("hidden_states", hidden_states, (*leading, cache.shape[2]), (cache.dtype,), cache.device)
    if is_flat:
        tokens = hidden_states.shape[0] // batch if batch else count
    else:
        tokens = hidden_states.shape[1]
    if tokens < count or (is_flat and batch * tokens != hidden_states.shape[0]):
        shape = list(hidden_states.shape)
        raise ValueError(f"hidden_states must have {count} tokens for each of {batch} sequences, got shape {shape}")
    return hidden_states.view(batch, tokens, cache.shape[2]) if is_flat else hidden_states


torch.library.define(
    add_op_namespace_prefix("save_draft_windows"),
    "(Tensor drafts, Tensor cache, Tensor slots, Tensor(a!) windows) -> ()",
)
torch.library.impl(add_op_namespace_prefix("save_draft_windows"), "default", save_draft_windows)
torch.library.register_fake(add_op_namespace_prefix("save_draft_windows"), lambda *_: None)

torch.library.define(
    add_op_namespace_prefix("store_accepted_windows"),
    "(Tensor drafts, Tensor(a!) cache, Tensor slots, Tensor accepted, Tensor? crossed, Tensor? track_steps, "
    "Tensor? track_slots) -> ()",
)
torch.library.impl(add_op_namespace_prefix("store_accepted_windows"), "default", store_accepted_windows)
torch.library.register_fake(add_op_namespace_prefix("store_accepted_windows"), lambda *_: None)
