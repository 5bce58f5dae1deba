"""Each program's share of a call, and a sequence's inputs."""

import triton
import triton.language as tl

from .._runtime import Strided


@triton.jit
def in_units(x: Strided, UNIT: tl.constexpr) -> Strided:
    """Show that all strides but the last are multiples of UNIT."""
    strides = ()
    for i in tl.static_range(len(x.strides) - 1):
        strides = strides + (x.strides[i] // UNIT * UNIT,)
    return Strided(x.data, strides + (x.strides[len(x.strides) - 1],))


@triton.jit
def first_channel(channels: tl.tensor, CHANNELS: tl.constexpr) -> tl.tensor:
    """Neighbouring programs take neighbouring channels."""
    return tl.program_id(0) % ((channels + CHANNELS - 1) // CHANNELS) * CHANNELS


@triton.jit
def locate(channels: tl.tensor, CHANNELS: tl.constexpr, SPAN: tl.constexpr) -> tl.tuple:
    """This program's block of rows, and its channels [1, CHANNELS], of which a thread loads `SPAN` at a time."""
    block = tl.program_id(0) // ((channels + CHANNELS - 1) // CHANNELS)
    # The limit gives tiles of any height the same threads for each channel.
    channel = tl.max_contiguous(first_channel(channels, CHANNELS) + tl.arange(0, CHANNELS), SPAN)
    return block.to(tl.int64), channel[None, :]


@triton.jit
def load_inputs(
    tokens: tl.tensor,
    token_stride: tl.tensor,
    history: tl.tensor,
    history_stride: tl.tensor,
    kept: tl.tensor,
    position: tl.tensor,
    wanted: tl.tensor,
    has_history: tl.tensor,
) -> tl.tensor:
    """A sequence's inputs. Position 0 is the first of `tokens`, and -1 the newest of the `kept` rows of `history`.

    History that is switched off reads as zero and is never loaded, since a stale slot may hold NaN.
    """
    position = position.to(tl.int64)
    is_old = position < 0
    # One load from selected pointers would do, but AMD's compiler fails on it.
    old = tl.load(history + (kept + position) * history_stride, wanted & is_old & has_history, 0.0)
    new = tl.load(tokens + position * token_stride, wanted & ~is_old, 0.0)
    if old.dtype != new.dtype:
        old, new = old.to(tl.float32), new.to(tl.float32)
    return tl.where(is_old, old, new)
