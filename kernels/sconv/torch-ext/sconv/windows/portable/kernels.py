"""The kernels that only copy windows of inputs. A program takes one window's rows, for a block of channels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...portable.addressing import load_inputs, locate
from ...portable.launch import await_inputs


class Tracking(NamedTuple):
    """Strided vectors: where `crossed` holds, the window after `steps` drafts goes to a second slot."""

    crossed: Any
    steps: Any
    slots: Any


@triton.jit
def _locate_window(channels: tl.tensor, KEPT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    window, channel = locate(channels, CHANNELS, CHANNELS)
    row, channel = tl.arange(0, ROWS)[:, None], channel.to(tl.int64)
    return window, row, channel, (row < KEPT) & (channel < channels)


@triton.jit
def _window_after(
    count: tl.tensor,
    tokens: tl.tensor,
    token_stride: tl.tensor,
    cache: Strided,
    slot: tl.tensor,
    row: tl.tensor,
    channel: tl.tensor,
    wanted: tl.tensor,
    has_history: tl.tensor,
    KEPT: tl.constexpr,
) -> tl.tensor:
    history = address(cache, (slot,)) + channel * cache.strides[2]
    return load_inputs(tokens, token_stride, history, cache.strides[1], KEPT, count + row - KEPT, wanted, has_history)


@triton.jit
def store_final_windows(
    cache: Strided,
    x: Strided,
    slots: Strided,
    has_history: Strided,
    starts: Strided,
    channels: tl.tensor,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    sequence, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    keeps_history = tl.load(address(has_history, (sequence,)))
    start = tl.load(address(starts, (sequence,)))
    length = tl.load(address(starts, (sequence + 1,))) - start
    wanted &= (slot >= 0) & (length > 0)
    tokens = address(x, (start, channel))
    window = _window_after(length, tokens, x.strides[0], cache, slot, row, channel, wanted, keeps_history, KEPT)
    # Rows shift between threads, so all must have read theirs.
    tl.debug_barrier()
    tl.store(address(cache, (slot, row, channel)), window, wanted)


@triton.jit
def store_chosen_rows(
    cache: Strided,
    x: Strided,
    rows: Strided,
    mask: Strided,
    slots: Strided,
    channels: tl.tensor,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    sequence, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    token = tl.load(address(rows, (sequence, row)), row < KEPT, 0)
    wanted &= tl.load(address(mask, (sequence,))) & (slot >= 0)
    tl.store(address(cache, (slot, row, channel)), tl.load(address(x, (token, channel)), wanted), wanted)


@triton.jit(do_not_specialize=["count"])
def save_draft_windows(
    cache: Strided,
    drafts: Strided,
    slots: Strided,
    windows: Strided,
    out_rows: Strided,
    count: tl.tensor,
    channels: tl.tensor,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    index, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    sequence, draft = index // count, index % count
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    is_live, out_row = slot >= 0, sequence
    if out_rows is not None:
        out_row = tl.load(address(out_rows, (sequence,)))
        is_live &= out_row >= 0
    wanted &= is_live
    tokens = address(drafts, (sequence,)) + channel * drafts.strides[2]
    window = _window_after(draft + 1, tokens, drafts.strides[1], cache, slot, row, channel, wanted, is_live, KEPT)
    tl.store(address(windows, (out_row, draft, row, channel)), window, wanted)


@triton.jit
def store_accepted_windows(
    cache: Strided,
    drafts: Strided,
    slots: Strided,
    accepted: Strided,
    tracking: Tracking,
    channels: tl.tensor,
    KEPT: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    sequence, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    count = tl.load(address(accepted, (sequence,)))
    is_live = (slot >= 0) & (count >= 0)
    wanted &= is_live
    tokens = address(drafts, (sequence,)) + channel * drafts.strides[2]
    window = _window_after(count, tokens, drafts.strides[1], cache, slot, row, channel, wanted, is_live, KEPT)
    if tracking is not None:
        step = tl.load(address(tracking.steps, (sequence,)))
        track_slot = tl.load(address(tracking.slots, (sequence,)))
        is_tracked = wanted & tl.load(address(tracking.crossed, (sequence,))) & (step >= 0) & (track_slot >= 0)
        tracked = _window_after(step, tokens, drafts.strides[1], cache, slot, row, channel, is_tracked, is_live, KEPT)
    # Both windows come from the old history, whose rows shift between threads.
    tl.debug_barrier()
    tl.store(address(cache, (slot, row, channel)), window, wanted)
    if tracking is not None:
        tl.store(address(cache, (track_slot, row, channel)), tracked, is_tracked)
