"""The four calls that copy windows."""

from typing import NamedTuple

from .._runtime import ANY_FLOAT, AnyTensor, Paths, UnsupportedError, check_tensor, checked_flag, is_tensor
from ..operands import BOOL, INDICES, INTEGERS, check_cache, check_covers, check_input, checked_count
from ..writing import writing_operation


class Update(NamedTuple):
    cache: AnyTensor
    x: AnyTensor
    slots: AnyTensor
    has_history: AnyTensor
    starts: AnyTensor


class Gather(NamedTuple):
    cache: AnyTensor
    x: AnyTensor
    rows: AnyTensor
    mask: AnyTensor
    slots: AnyTensor


class Save(NamedTuple):
    cache: AnyTensor
    drafts: AnyTensor
    slots: AnyTensor
    windows: AnyTensor
    batch: int
    length: int  # each sequence's drafts
    rows: AnyTensor  # of `windows`, one for each sequence; None for its own number


class Accept(NamedTuple):
    cache: AnyTensor
    drafts: AnyTensor
    slots: AnyTensor
    accepted: AnyTensor
    length: int
    tracks: bool
    crossed: AnyTensor
    track_steps: AnyTensor
    track_slots: AnyTensor


def _checked_update(call: Update) -> Update:
    cache, x, slots, has_history, starts = call
    check_cache(cache)
    check_input("x", x, ("T", cache.shape[2]), (cache.dtype,), cache.device)
    check_input("has_initial_state", has_history, ("B",), BOOL, cache.device)
    batch = has_history.shape[0]
    check_input("cache_indices", slots, ("B",), INDICES, cache.device)
    if slots.shape[0] < batch:  # SGLang counts the sequences by these
        raise UnsupportedError(f"cache_indices must have has_initial_state's {batch} entries, got {slots.shape[0]}")
    check_input("query_start_loc", starts, (batch + 1,), INDICES, cache.device)
    return call


def _checked_gather(call: Gather) -> Gather:
    cache, x, rows, mask, slots = call
    check_cache(cache)
    (_, kept, channels), device = cache.shape, cache.device
    check_input("hidden_states", x, ("T", channels), (cache.dtype,), device)
    check_input("mask", mask, ("B",), BOOL, device)
    check_input("track_conv_indices", rows, (mask.shape[0], kept), INTEGERS, device)
    check_covers("dst_indices", slots, mask.shape[0], INDICES, device)
    return call


def _checked_save(call: Save) -> Save | None:
    cache, drafts, slots, windows, batch, length, rows = call
    batch, length = checked_count("batch_size", batch), checked_count("draft_token_num", length)
    check_cache(cache)
    (_, kept, channels), dtypes, device = cache.shape, (cache.dtype,), cache.device
    if batch == 0 or length == 0 or kept == 0:
        return None
    _check_drafts(drafts, cache, batch, length, may_have_more=True)
    check_tensor("sconv_cache", cache, cache.shape, dtypes)
    check_tensor("hidden_states", drafts, drafts.shape, dtypes)
    check_covers("cache_indices", slots, batch, INDICES, device)
    check_tensor("intermediate_out", windows, ("rows", length, kept, channels), dtypes, device, ANY_FLOAT)
    if rows is not None:
        check_covers("out_rows", rows, batch, INDICES, device)
    elif windows.shape[0] < batch:
        raise ValueError(f"intermediate_out must have at least {batch} rows, got shape {list(windows.shape)}")
    return Save(cache, drafts, slots, windows, batch, length, rows)


def _checked_accept(call: Accept) -> Accept:
    cache, drafts, slots, accepted, length, tracks, crossed, track_steps, track_slots = call
    length = checked_count("draft_token_num", length)
    check_cache(cache)
    check_input("cache_indices", slots, ("B",), INDICES, cache.device)
    batch, device = slots.shape[0], cache.device
    _check_drafts(drafts, cache, batch, length, may_have_more=False)
    check_covers("num_accept_tokens", accepted, batch, INDICES, device)
    if not checked_flag("do_tracking", tracks):
        return Accept(cache, drafts, slots, accepted, length, False, None, None, None)
    check_covers("crossed", crossed, batch, BOOL, device)
    check_covers("track_step", track_steps, batch, INDICES, device)
    check_covers("mamba_track_indices", track_slots, batch, INDICES, device)
    return Accept(cache, drafts, slots, accepted, length, True, crossed, track_steps, track_slots)


def _check_drafts(drafts: AnyTensor, cache: AnyTensor, batch: int, length: int, may_have_more: bool) -> None:
    """Require [batch, length, D], or that flattened to two dimensions."""
    is_flat = is_tensor(drafts) and drafts.ndim == 2
    leading: tuple[int | str, ...] = ("T",) if is_flat else (batch, "N")
    check_input("hidden_states", drafts, (*leading, cache.shape[2]), (cache.dtype,), cache.device)
    if is_flat:
        tokens = drafts.shape[0] // batch if batch else length
    else:
        tokens = drafts.shape[1]
    if (tokens < length if may_have_more else tokens != length) or (is_flat and batch * tokens != drafts.shape[0]):
        shape = list(drafts.shape)
        raise ValueError(f"hidden_states must have {length} tokens for each of {batch} sequences, got shape {shape}")


_PATHS = Paths(__package__, "portable")

UPDATE = writing_operation(
    "store_final_windows",
    "Tensor(a!) cache, Tensor x, Tensor slots, Tensor has_history, Tensor starts",
    Update,
    _PATHS,
    _checked_update,
    growing=("x", "slots", "has_history", "starts"),
)
GATHER = writing_operation(
    "store_chosen_rows",
    "Tensor(a!) cache, Tensor x, Tensor rows, Tensor mask, Tensor slots",
    Gather,
    _PATHS,
    _checked_gather,
    growing=("x", "rows", "mask", "slots"),
)
SAVE = writing_operation(
    "save_draft_windows",
    "Tensor cache, Tensor drafts, Tensor slots, Tensor(a!) windows, SymInt batch, SymInt length, Tensor? rows",
    Save,
    _PATHS,
    _checked_save,
    growing=("drafts", "slots", "windows", "batch", "rows"),
)
ACCEPT = writing_operation(
    "store_accepted_windows",
    "Tensor(a!) cache, Tensor drafts, Tensor slots, Tensor accepted, SymInt length, bool tracks, Tensor? crossed, "
    "Tensor? track_steps, Tensor? track_slots",
    Accept,
    _PATHS,
    _checked_accept,
    growing=("drafts", "slots", "accepted", "crossed", "track_steps", "track_slots"),
)
