"""The kernels that only copy windows of inputs. A program takes one window's rows, for a block of channels."""

from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .addressing import address, load_inputs, locate, view
from .launch import await_inputs, launch


def store_final_windows(x: Tensor, cache: Tensor, slots: Tensor, has_history: Tensor, starts: Tensor) -> None:
    _launch(_store_final_windows, has_history.shape[0], cache, view(x), view(slots), view(has_history), view(starts))


def store_chosen_rows(x: Tensor, cache: Tensor, rows: Tensor, mask: Tensor, slots: Tensor) -> None:
    _launch(_store_chosen_rows, mask.shape[0], cache, view(x), view(rows), view(mask), view(slots))


def save_draft_windows(drafts: Tensor, cache: Tensor, slots: Tensor, windows: Tensor) -> None:
    batch, count = drafts.shape[0], windows.shape[1]
    _launch(_save_draft_windows, batch * count, cache, view(drafts), view(slots), view(windows), count)


def store_accepted_windows(
    drafts: Tensor, cache: Tensor, slots: Tensor, accepted: Tensor, crossed: Tensor | None, track_steps: Tensor | None,
    track_slots: Tensor | None,
) -> None:  # fmt: skip
    views = map(view, (drafts, slots, accepted, crossed, track_steps, track_slots))
    _launch(_store_accepted_windows, drafts.shape[0], cache, *views)


def _launch(kernel: Any, windows: int, cache: Tensor, *arguments: object) -> None:
    _, kept, channels = cache.shape
    tile = tiles.window_tile(kept)
    programs = windows * tile.programs(kept, channels)
    launch(kernel, programs, cache, view(cache), *arguments, channels, kept, tile.rows, tile.channels, warps=tile.warps)


@triton.jit
def _locate_window(channels: tl.tensor, KEPT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    window, channel = locate(channels, CHANNELS, CHANNELS)
    row, channel = tl.arange(0, ROWS)[:, None], channel.to(tl.int64)
    return window, row, channel, (row < KEPT) & (channel < channels)


@triton.jit
def _window_after(
    count: tl.tensor, tokens: tl.tensor, token_stride: tl.tensor, cache: tl.tuple, slot: tl.tensor, row: tl.tensor,
    channel: tl.tensor, wanted: tl.tensor, has_history: tl.tensor, KEPT: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    history = address(cache, (slot,)) + channel * cache[3]
    return load_inputs(tokens, token_stride, history, cache[2], KEPT, count + row - KEPT, wanted, has_history)


@triton.jit
def _store_final_windows(
    cache: tl.tuple, x: tl.tuple, slots: tl.tuple, has_history: tl.tuple, starts: tl.tuple, channels: tl.tensor,
    KEPT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    keeps_history = tl.load(address(has_history, (sequence,)))
    start = tl.load(address(starts, (sequence,)))
    length = tl.load(address(starts, (sequence + 1,))) - start
    wanted &= (slot >= 0) & (length > 0)
    tokens = address(x, (start, channel))
    window = _window_after(length, tokens, x[1], cache, slot, row, channel, wanted, keeps_history, KEPT)
    # Rows shift between threads, so all must have read theirs.
    tl.debug_barrier()
    tl.store(address(cache, (slot, row, channel)), window, wanted)


@triton.jit
def _store_chosen_rows(
    cache: tl.tuple, x: tl.tuple, rows: tl.tuple, mask: tl.tuple, slots: tl.tuple, channels: tl.tensor,
    KEPT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    token = tl.load(address(rows, (sequence, row)), row < KEPT, 0)
    wanted &= tl.load(address(mask, (sequence,))) & (slot >= 0)
    tl.store(address(cache, (slot, row, channel)), tl.load(address(x, (token, channel)), wanted), wanted)


@triton.jit(do_not_specialize=["count"])
def _save_draft_windows(
    cache: tl.tuple, drafts: tl.tuple, slots: tl.tuple, windows: tl.tuple, count: tl.tensor, channels: tl.tensor,
    KEPT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    index, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    sequence, draft = index // count, index % count
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    is_live = slot >= 0
    wanted &= is_live
    tokens = address(drafts, (sequence,)) + channel * drafts[3]
    window = _window_after(draft + 1, tokens, drafts[2], cache, slot, row, channel, wanted, is_live, KEPT)
    tl.store(address(windows, (sequence, draft, row, channel)), window, wanted)


@triton.jit
def _store_accepted_windows(
    cache: tl.tuple, drafts: tl.tuple, slots: tl.tuple, accepted: tl.tuple, crossed: tl.tuple, track_steps: tl.tuple,
    track_slots: tl.tuple, channels: tl.tensor,
    KEPT: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    sequence, row, channel, wanted = _locate_window(channels, KEPT, ROWS, CHANNELS)
    await_inputs(OVERLAPS)
    slot = tl.load(address(slots, (sequence,)))
    count = tl.load(address(accepted, (sequence,)))
    is_live = (slot >= 0) & (count >= 0)
    wanted &= is_live
    tokens = address(drafts, (sequence,)) + channel * drafts[3]
    window = _window_after(count, tokens, drafts[2], cache, slot, row, channel, wanted, is_live, KEPT)
    if crossed is not None:
        step = tl.load(address(track_steps, (sequence,)))
        track_slot = tl.load(address(track_slots, (sequence,)))
        is_tracked = wanted & tl.load(address(crossed, (sequence,))) & (step >= 0) & (track_slot >= 0)
        tracked = _window_after(step, tokens, drafts[2], cache, slot, row, channel, is_tracked, is_live, KEPT)
    # Both windows come from the old history, whose rows shift between threads.
    tl.debug_barrier()
    tl.store(address(cache, (slot, row, channel)), window, wanted)
    if crossed is not None:
        tl.store(address(cache, (track_slot, row, channel)), tracked, is_tracked)
