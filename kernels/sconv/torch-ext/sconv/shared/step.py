"""The convolution over a dense batch [batch, channels, length] that continues from a state, and updates it."""

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .addressing import address, load_inputs, locate, view
from .dense import load_bias
from .launch import await_inputs, launch
from .taps import convolve, form_of, load_taps

_SHIFTED_COLUMNS = tl.constexpr(4)


def step(x: Tensor, state: Tensor, weight: Tensor, bias: Tensor | None, y: Tensor, silu: bool) -> None:
    batch, channels, length = x.shape
    tile = tiles.step_tile(length)
    launch(
        _step, batch * tile.programs(1, channels), x,
        view(x), view(state), weight, view(bias), view(y), length, state.shape[2], channels,
        form_of(weight, tile.span, silu), tile.rows, tile.channels, warps=tile.warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["length", "kept"])
def _step(
    x: tl.tuple, state: tl.tuple, weight: tl.tensor, bias: tl.tuple, y: tl.tuple, length: tl.tensor, kept: tl.tensor,
    channels: tl.tensor, FORM: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """One program takes all of a sequence's tokens, since it then overwrites the state that the first ones read."""
    sequence, channel = locate(channels, CHANNELS, FORM.span)
    in_range = channel < channels
    new, old = address(x, (sequence, channel)), address(state, (sequence, channel))
    await_inputs(OVERLAPS)
    taps = load_taps(weight, channels, FORM, CHANNELS)
    offset = None if bias is None else load_bias(bias, channel, channels)
    for first in range(0, length, TOKENS):
        token = first + tl.arange(0, TOKENS)[:, None]
        wanted = (token < length) & in_range
        inputs = ()
        for tap in tl.static_range(tl.constexpr(FORM.width)):
            position = token + (tap + 1 - FORM.width)
            inputs = inputs + (load_inputs(new, x[3], old, state[3], kept, position, wanted, wanted),)
        tl.store(address(y, (sequence, channel, token)), convolve(taps, inputs, offset, FORM), wanted)

    for first in range(0, kept, _SHIFTED_COLUMNS):
        column = first + tl.arange(0, _SHIFTED_COLUMNS)[:, None]
        is_kept = (column < kept) & in_range
        shifted = load_inputs(new, x[3], old, state[3], kept, column + length - kept, is_kept, is_kept)
        # Columns shift between threads, so all must have read theirs. Later rounds read only later columns.
        tl.debug_barrier()
        tl.store(address(state, (sequence, channel, column)), shifted, is_kept)
