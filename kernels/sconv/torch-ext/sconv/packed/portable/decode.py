"""One token for each sequence: the convolution and the cache update."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...portable.addressing import in_units, locate
from ...portable.launch import await_inputs
from ...portable.taps import convolve, load_taps


class Tracking(NamedTuple):
    """Which rows' new windows also go to a second slot."""

    mask: Any
    slots: Any
    rows: Any  # that both have


@triton.jit(do_not_specialize=["batch"])
def decode(
    x: Strided,
    weight: tl.tensor,
    cache: Strided,
    slots: Strided,
    cache_mask: Strided,
    tracking: Tracking,
    y: tl.tensor,
    batch: tl.tensor,
    channels: tl.constexpr,
    FORM: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A small call is all latency, which a division by a variable channel count would add to."""
    if UNIT > 1:
        x, cache = in_units(x, UNIT), in_units(cache, UNIT)
    block, channel = locate(channels, CHANNELS, FORM.span)
    row = block * ROWS + tl.arange(0, ROWS)[:, None]
    is_row = row < batch
    in_range = is_row & (channel < channels)
    await_inputs(OVERLAPS)

    slot = tl.load(address(slots, (row,)), is_row, -1)
    has_history = tl.load(address(cache_mask, (row,)), is_row, 0)
    token = tl.load(address(x, (row, channel)), in_range)
    is_live = slot >= 0
    channel_offset = channel.to(tl.int64) * cache.strides[2]
    window = address(cache, (slot,)) + channel_offset
    inputs, source = (), window
    for _ in tl.static_range(tl.constexpr(FORM.width - 1)):
        inputs = inputs + (tl.load(source, is_live & has_history & in_range, 0.0),)
        source += cache.strides[1]
    inputs = inputs + (token,)
    if tracking is not None:
        may_track = is_live & (row < tracking.rows)
        is_tracked = tl.load(address(tracking.mask, (row,)), may_track, 0)
        track_slot = tl.load(address(tracking.slots, (row,)), may_track, -1)
    taps = load_taps(weight, channels, FORM, CHANNELS)
    tl.store(y + row * channels + channel, convolve(taps, inputs, None, FORM), in_range)

    # The thread that overwrites an element need not be the one that read it.
    tl.debug_barrier()
    _store_rows(window, cache.strides[1], inputs[1:], is_live & in_range)
    if tracking is not None:
        track_window = address(cache, (track_slot,)) + channel_offset
        _store_rows(track_window, cache.strides[1], inputs[1:], is_tracked & (track_slot >= 0) & in_range)


@triton.jit
def _store_rows(target: tl.tensor, stride: tl.tensor, rows: tl.tuple, wanted: tl.tensor) -> None:
    for i in tl.static_range(len(rows)):
        tl.store(target, rows[i], wanted)
        target += stride
