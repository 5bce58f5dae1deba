"""Storing windows of inputs: those of packed tokens, and those of drafts, of which each sequence has as many."""

from torch import Tensor

from .op import ACCEPT, GATHER, SAVE, UPDATE, Accept, Gather, Save, Update


def update_sconv_cache(
    x: Tensor, sconv_cache: Tensor, cache_indices: Tensor, has_initial_state: Tensor, query_start_loc: Tensor
) -> None:
    """Store each sequence's newest W - 1 inputs in its slot. Call it after `causal_conv1d`.

    Args:
        x: [T, D] in the cache's dtype.
        cache_indices: int32 or int64 [>= B]. Padded sequences, marked -1, and empty ones write nothing.
        has_initial_state: bool [B]. Whether older rows of the slot, or zeros, precede a sequence shorter than W - 1.
        query_start_loc: int32 or int64 [B + 1].
    """
    UPDATE(Update(sconv_cache, x, cache_indices, has_initial_state, query_start_loc))


def fused_gather_scatter_to_sconv_cache(
    hidden_states: Tensor, sconv_cache: Tensor, track_conv_indices: Tensor, mask: Tensor, dst_indices: Tensor
) -> None:
    """Where `mask[b]`, copy row `track_conv_indices[b, j]` of `hidden_states` to `sconv_cache[dst_indices[b], j]`.

    Args:
        hidden_states: [T, D] in the cache's dtype.
        track_conv_indices: [B, W - 1], of any integer dtype.
        mask: bool [B].
        dst_indices: int32 or int64 [>= B]. A row marked -1 writes nothing.
    """
    GATHER(Gather(sconv_cache, hidden_states, track_conv_indices, mask, dst_indices))


def save_intermediate_conv_windows(
    sconv_cache: Tensor,
    hidden_states: Tensor,
    cache_indices: Tensor,
    intermediate_out: Tensor,
    batch_size: int,
    draft_token_num: int,
    out_rows: Tensor | None = None,
) -> None:
    """Set `intermediate_out[b, t]` to what sequence b's slot would hold after t + 1 drafts. The cache is only read.

    Args:
        hidden_states: [batch_size, >= draft_token_num, D] in the cache's dtype, or that flattened to two dimensions.
        cache_indices: int32 or int64 [>= batch_size]. A padded row, marked -1, writes nothing.
        intermediate_out: [>= batch_size, draft_token_num, W - 1, D] in the cache's dtype.
        out_rows: int32 or int64 [>= batch_size]. Sequence b then writes row `out_rows[b]` of `intermediate_out`, which
            may have any number of rows, or nothing if that is -1.

    The three tensors of D channels must be contiguous in that dimension.
    """
    SAVE(Save(sconv_cache, hidden_states, cache_indices, intermediate_out, batch_size, draft_token_num, out_rows))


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
    tracking = do_tracking, crossed, track_step, mamba_track_indices
    ACCEPT(Accept(sconv_cache, hidden_states, cache_indices, num_accept_tokens, draft_token_num, *tracking))
