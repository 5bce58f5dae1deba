"""The convolution over a dense batch [batch, channels, length] that continues from a state, and updates it."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...portable.addressing import load_inputs, locate
from ...portable.launch import await_inputs
from ...portable.taps import convolve, load_taps
from .kernels import load_bias

_SHIFTED_COLUMNS = tl.constexpr(4)


@triton.jit(do_not_specialize=["length", "kept"])
def step(
    x: Strided,
    state: Strided,
    weight: tl.tensor,
    bias: Strided,
    y: Strided,
    length: tl.tensor,
    kept: tl.tensor,
    channels: tl.tensor,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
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
            inputs = inputs + (load_inputs(new, x.strides[2], old, state.strides[2], kept, position, wanted, wanted),)
        tl.store(address(y, (sequence, channel, token)), convolve(taps, inputs, offset, FORM), wanted)

    for first in range(0, kept, _SHIFTED_COLUMNS):
        column = first + tl.arange(0, _SHIFTED_COLUMNS)[:, None]
        is_kept = (column < kept) & in_range
        shifted = load_inputs(new, x.strides[2], old, state.strides[2], kept, column + length - kept, is_kept, is_kept)
        # Columns shift between threads, so all must have read theirs. Later rounds read only later columns.
        tl.debug_barrier()
        tl.store(address(state, (sequence, channel, column)), shifted, is_kept)
