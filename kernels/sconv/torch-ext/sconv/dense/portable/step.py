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
    seen: Strided,
    slots: Strided,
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
    """One program takes all of a sequence's tokens, since it then overwrites the state that the first ones read.

    With `seen` the state is a ring, and otherwise its columns shift.
    """
    sequence, channel = locate(channels, CHANNELS, FORM.span)
    in_range = channel < channels
    new, old = address(x, (sequence, channel)), address(state, (sequence, channel))
    await_inputs(OVERLAPS)
    slot, is_live = sequence, in_range
    if slots is not None:
        slot = tl.load(address(slots, (sequence,))).to(tl.int64)
        old, is_live = address(state, (slot, channel)), in_range & (slot >= 0)
    if seen is not None:
        # The first token's column. A remainder has its dividend's sign.
        head = (tl.load(address(seen, (sequence,))).to(tl.int64) % kept + kept) % kept
    taps = load_taps(weight, channels, FORM, CHANNELS)
    offset = None if bias is None else load_bias(bias, channel, channels)
    for first in range(0, length, TOKENS):
        token = first + tl.arange(0, TOKENS)[:, None]
        wanted = (token < length) & is_live
        inputs = ()
        for tap in tl.static_range(tl.constexpr(FORM.width)):
            position = token + (tap + 1 - FORM.width)
            end = kept if seen is None else tl.where(head + position < 0, head + kept, head)
            inputs = inputs + (load_inputs(new, x.strides[2], old, state.strides[2], end, position, wanted, wanted),)
        result = convolve(taps, inputs, offset, FORM)
        if slots is not None:
            result = tl.where(is_live, result, 0.0)
        tl.store(address(y, (sequence, channel, token)), result, (token < length) & in_range)

    for first in range(0, kept, _SHIFTED_COLUMNS):
        column = first + tl.arange(0, _SHIFTED_COLUMNS)[:, None]
        is_kept, source = (column < kept) & is_live, column + length - kept
        if seen is not None:
            is_kept, column = is_kept & (source >= 0), (head + source) % kept
        shifted = load_inputs(new, x.strides[2], old, state.strides[2], kept, source, is_kept, is_kept)
        # Columns shift between threads, so all must have read theirs. Later rounds read only later columns.
        tl.debug_barrier()
        tl.store(address(state, (slot, channel, column)), shifted, is_kept)
