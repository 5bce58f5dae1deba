"""One token for each sequence: the convolution and the cache update."""

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .addressing import address, locate, view
from .launch import await_inputs, launch
from .taps import convolve, form_of, load_taps


def decode(
    x: Tensor, weight: Tensor, cache: Tensor, slots: Tensor, cache_mask: Tensor, track_mask: Tensor | None,
    track_slots: Tensor | None, y: Tensor, silu: bool, residual: bool,
) -> None:  # fmt: skip
    batch, channels = x.shape
    tile = tiles.decode_tile(channels)
    trackable = 0 if track_mask is None or track_slots is None else min(track_mask.shape[0], track_slots.shape[0])
    launch(
        _decode, tile.programs(batch, channels), x,
        view(x), weight, view(cache), view(slots), view(cache_mask), view(track_mask), view(track_slots), y,
        batch, trackable, channels,
        form_of(weight, tile.span, silu, residual), tile.rows, tile.channels, warps=tile.warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["batch", "trackable"])
def _decode(
    x: tl.tuple, weight: tl.tensor, cache: tl.tuple, slots: tl.tuple, cache_mask: tl.tuple, track_mask: tl.tuple,
    track_slots: tl.tuple, y: tl.tensor, batch: tl.tensor, trackable: tl.tensor, channels: tl.constexpr,
    FORM: tl.constexpr, ROWS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A small call is all latency, which a division by a variable channel count would add to."""
    block, channel = locate(channels, CHANNELS, FORM.span)
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < batch
    in_range = is_row & (channel < channels)
    await_inputs(OVERLAPS)

    slot = tl.load(address(slots, (row,)), is_row, -1)
    has_history = tl.load(address(cache_mask, (row,)), is_row, 0)
    token = tl.load(address(x, (row, channel)), in_range)
    is_live = slot >= 0
    channel_offset = channel.to(tl.int64) * cache[3]
    window = address(cache, (slot,)) + channel_offset
    inputs, source = (), window
    for _ in tl.static_range(tl.constexpr(FORM.width - 1)):
        inputs = inputs + (tl.load(source, is_live & has_history & in_range, 0.0),)
        source += cache[2]
    inputs = inputs + (token,)
    if track_mask is not None:
        may_track = is_live & (row < trackable)
        is_tracked = tl.load(address(track_mask, (row,)), may_track, 0)
        track_slot = tl.load(address(track_slots, (row,)), may_track, -1)
    taps = load_taps(weight, channels, FORM, CHANNELS)
    tl.store(y + row * channels + channel, convolve(taps, inputs, None, FORM), in_range)

    # The thread that overwrites an element need not be the one that read it.
    tl.debug_barrier()
    _store_rows(window, cache[2], inputs[1:], is_live & in_range)
    if track_mask is not None:
        track_window = address(cache, (track_slot,)) + channel_offset
        _store_rows(track_window, cache[2], inputs[1:], is_tracked & (track_slot >= 0) & in_range)


@triton.jit
def _store_rows(target: tl.tensor, stride: tl.tensor, rows: tl.tuple, wanted: tl.tensor) -> None:
    for i in tl.static_range(len(rows)):
        tl.store(target, rows[i], wanted)
        target += stride
