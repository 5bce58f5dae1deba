"""The convolution over packed sequences."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...portable.addressing import in_units, load_inputs, locate
from ...portable.launch import await_inputs
from ...portable.taps import convolve, load_taps

# More at a time would cost every program registers, though few meet a boundary.
_BOUNDARY_TOKENS = tl.constexpr(2)


class Sequences(NamedTuple):
    """Strided vectors."""

    has_history: Any  # or None, if all have
    slots: Any
    starts: Any
    owners: Any  # each token's sequence


@triton.jit(do_not_specialize=["tokens"])
def convolve_packed(
    x: Strided,
    weight: tl.tensor,
    cache: Strided,
    sequences: Sequences,
    y: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    UNIT: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A tile that lies inside one sequence, with the rows before it, loads each row once and needs no other lookup."""
    KEPT: tl.constexpr = FORM.width - 1
    if UNIT > 1:  # Triton itself notices only multiples of 16
        channels, x, cache = channels // UNIT * UNIT, in_units(x, UNIT), in_units(cache, UNIT)
    block, channel = locate(channels, CHANNELS, FORM.span)
    first = block * TOKENS
    in_range = channel < channels
    is_whole = (first >= KEPT) & (first + TOKENS <= tokens)
    await_inputs(OVERLAPS)

    oldest_owner = tl.load(address(sequences.owners, (first - KEPT,)), is_whole, 0)
    newest_owner = tl.load(address(sequences.owners, (first + (TOKENS - 1),)), is_whole, -1)
    # Requested before the owners arrive, so that the two waits overlap.
    rows, source, wanted = (), address(x, (first - KEPT, channel)), is_whole & in_range
    for _ in tl.static_range(KEPT + TOKENS):
        rows = rows + (tl.load(source, wanted),)
        source += x.strides[0]
    taps = load_taps(weight, channels, FORM, CHANNELS)

    if oldest_owner == newest_owner:
        target = y + first * channels + channel
        for i in tl.static_range(TOKENS):
            tl.store(target, convolve(taps, rows[i : i + FORM.width], None, FORM), in_range)
            target += channels
    else:
        for offset in range(0, tl.minimum(tokens - first, TOKENS).to(tl.int32), _BOUNDARY_TOKENS):
            token = first + offset + tl.arange(0, _BOUNDARY_TOKENS)[:, None]
            inputs = gather_inputs(x, cache, sequences, token, tokens, channel, in_range, KEPT)
            tl.store(y + token * channels + channel, convolve(taps, inputs, None, FORM), (token < tokens) & in_range)


@triton.jit
def gather_inputs(
    x: Strided,
    cache: Strided,
    sequences: Sequences,
    token: tl.tensor,
    tokens: tl.tensor,
    channel: tl.tensor,
    in_range: tl.tensor,
    KEPT: tl.constexpr,
) -> tl.tuple:
    """Each tap's inputs for tokens of any sequences."""
    is_token = token < tokens
    sequence = tl.load(address(sequences.owners, (token,)), is_token, 0)
    start = tl.load(address(sequences.starts, (sequence,)))
    slot = tl.load(address(sequences.slots, (sequence,)))
    has_history = slot >= 0
    if sequences.has_history is not None:
        has_history &= tl.load(address(sequences.has_history, (sequence,)))
    new = address(x, (start, channel))
    old = address(cache, (slot,)) + channel.to(tl.int64) * cache.strides[2]
    inputs = ()
    for tap in tl.static_range(KEPT + 1):
        position = token - start + (tap - KEPT)
        inputs = inputs + (
            load_inputs(new, x.strides[0], old, cache.strides[1], KEPT, position, is_token & in_range, has_history),
        )
    return inputs
