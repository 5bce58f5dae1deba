"""Storing windows of packed tokens in the cache."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided
from .operands import BOOL, INDICES, INTEGERS, check_cache, check_covers
from .shared.windows import store_chosen_rows, store_final_windows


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
    check_cache(sconv_cache)
    device = sconv_cache.device
    check_strided("x", x, ("T", sconv_cache.shape[2]), (sconv_cache.dtype,), device)
    check_strided("has_initial_state", has_initial_state, ("B",), BOOL, device)
    batch = has_initial_state.shape[0]
    check_covers("cache_indices", cache_indices, batch, INDICES, device)
    check_strided("query_start_loc", query_start_loc, (batch + 1,), INDICES, device)
    ops.store_final_windows.default(x, sconv_cache, cache_indices, has_initial_state, query_start_loc)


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
    check_cache(sconv_cache)
    (_, kept, channels), device = sconv_cache.shape, sconv_cache.device
    check_strided("hidden_states", hidden_states, ("T", channels), (sconv_cache.dtype,), device)
    check_strided("mask", mask, ("B",), BOOL, device)
    check_strided("track_conv_indices", track_conv_indices, (mask.shape[0], kept), INTEGERS, device)
    check_covers("dst_indices", dst_indices, mask.shape[0], INDICES, device)
    ops.store_chosen_rows.default(hidden_states, sconv_cache, track_conv_indices, mask, dst_indices)


torch.library.define(
    add_op_namespace_prefix("store_final_windows"),
    "(Tensor x, Tensor(a!) cache, Tensor slots, Tensor has_history, Tensor starts) -> ()",
)
torch.library.impl(add_op_namespace_prefix("store_final_windows"), "default", store_final_windows)
torch.library.register_fake(add_op_namespace_prefix("store_final_windows"), lambda *_: None)

torch.library.define(
    add_op_namespace_prefix("store_chosen_rows"),
    "(Tensor x, Tensor(a!) cache, Tensor rows, Tensor mask, Tensor slots) -> ()",
)
torch.library.impl(add_op_namespace_prefix("store_chosen_rows"), "default", store_chosen_rows)
torch.library.register_fake(add_op_namespace_prefix("store_chosen_rows"), lambda *_: None)
