"""The arithmetic of the convolution, which every kernel does in the same order."""

from typing import NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand
from .addressing import first_channel


class Form(NamedTuple):
    """What a kernel is compiled for. With the weight's strides known, one load fetches whole channels of taps."""

    width: int
    halvings: int  # that take the width, rounded up to a power of two, down to 1
    channel_stride: int
    tap_stride: int
    span: int  # neighbouring channels that one thread holds
    pack: int  # channels whose taps one load fetches
    silu: bool
    residual: bool


def form_of(weight: Operand, span: int, silu: bool, residual: bool = False) -> Form:
    width, strides, item_size = weight.shape[1], weight.strides, weight.element_size()
    halvings = (width - 1).bit_length()
    pack = min(span, 16 // (width * item_size)) if strides == (1 << halvings, 1) == (width, 1) else 1
    return Form(width, halvings, strides[0], strides[1], span, max(pack, 1), silu, residual)


@triton.jit
def load_taps(weight: tl.tensor, channels: tl.tensor, FORM: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    """A float32 row [1, CHANNELS] for each tap, oldest first.

    The load is shaped so that each thread gets the taps of its own channels. Otherwise they would change hands through
    shared memory, behind a barrier for each tap.
    """
    COLUMNS: tl.constexpr = 1 << FORM.halvings
    THREADS: tl.constexpr = CHANNELS // FORM.span
    piece, column = tl.arange(0, CHANNELS // FORM.pack)[:, None], tl.arange(0, FORM.pack * COLUMNS)[None, :]
    own = piece % THREADS * FORM.span + piece // THREADS * FORM.pack
    channel = (first_channel(channels, CHANNELS) + own).to(tl.int64)
    offsets = channel * FORM.channel_stride + column.to(tl.int64) * FORM.tap_stride
    if FORM.pack > 1:
        wanted = offsets < tl.cast(channels, tl.int64) * COLUMNS
    else:
        wanted = (channel < channels) & (column < FORM.width)
    pieces = tl.load(weight + offsets, wanted, 0.0)
    by_thread = pieces.reshape(FORM.span // FORM.pack, THREADS, FORM.pack * COLUMNS).permute(1, 0, 2)
    parts = columns_of(by_thread, CHANNELS, FORM.halvings)
    taps = ()
    for i in tl.static_range(tl.constexpr(FORM.width)):
        taps = taps + (parts[i].reshape(1, CHANNELS).to(tl.float32),)
    return taps


@triton.jit
def columns_of(x: tl.tensor, ROWS: tl.constexpr, HALVINGS: tl.constexpr) -> tl.tuple:
    """Of `x` seen as [ROWS, 2 ** HALVINGS], each [ROWS, 1]."""
    parts = (x,)
    for level in tl.static_range(HALVINGS):
        evens, odds = (), ()
        for i in tl.static_range(len(parts)):
            even, odd = tl.split(parts[i].reshape(ROWS, 1 << (HALVINGS - level - 1), 2))
            evens, odds = evens + (even,), odds + (odd,)
        parts = evens + odds
    return parts


@triton.jit
def convolve(taps: tl.tuple, inputs: tl.tuple, bias: tl.tensor, FORM: tl.constexpr) -> tl.tensor:
    """The float32 result for `inputs`, a tile for each tap. `bias` may be None."""
    total = taps[0] * inputs[0].to(tl.float32)
    for i in tl.static_range(1, tl.constexpr(FORM.width)):
        # Explicit, so that prefill and decode round alike.
        total = tl.fma(taps[i].broadcast_to(total.shape), inputs[i].to(tl.float32), total)
    if bias is not None:
        total += bias
    if FORM.silu:
        total = total / (1 + tl.exp(-total))
    if FORM.residual:
        total += inputs[FORM.width - 1].to(tl.float32)
    return total
