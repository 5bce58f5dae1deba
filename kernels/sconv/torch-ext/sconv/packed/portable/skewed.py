"""Long prefill with an odd count of 16-bit channels, whose rows start anywhere within 8 aligned bytes.

Loading and storing an element at a time would take a fifth longer. Here a thread stores one aligned *quad* of each
row. Those drift over seven channels, all of which it loads, in the quads that hold them. SKEW is both the count of
channels and the rows' stride, modulo 4, so each row's drift is known when compiling.

Each sequence's first tokens and each row's two ends are left over. Those take several trips to memory, one after
another, so they have programs of their own, which start first.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address, cdiv
from ...portable.launch import await_inputs
from ...portable.taps import columns_of, convolve
from .prefill import Sequences, gather_inputs

_MARGIN = tl.constexpr(8)  # channels at each end of a row, within which a thread's loads would leave it
_START_CHANNELS, _END_TOKENS = tl.constexpr(128), tl.constexpr(16)  # of one program


class Leftovers(NamedTuple):
    """Counts of programs."""

    starts: Any
    ends: Any


def count_leftovers(tokens: int, sequences: int, channels: int) -> Leftovers:
    return Leftovers(sequences * cdiv(channels, _START_CHANNELS.value), cdiv(tokens, _END_TOKENS.value))


@triton.jit(do_not_specialize=["tokens"])
def convolve_skewed(
    x: Strided,
    weight: tl.tensor,
    cache: Strided,
    sequences: Sequences,
    y: tl.tensor,
    tokens: tl.tensor,
    channels: tl.tensor,
    leftovers: Leftovers,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    CHANNELS: tl.constexpr,
    SKEW: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    await_inputs(OVERLAPS)
    program = tl.program_id(0) - leftovers.starts - leftovers.ends
    if program >= 0:
        blocks = tl.cdiv(channels, CHANNELS)
        first = (program // blocks).to(tl.int64) * TOKENS
        own = program % blocks * CHANNELS + 4 * tl.arange(0, CHANNELS // 4)[:, None]
        _convolve_quads(x, weight, sequences.owners, y, first, tokens, own, channels, FORM, TOKENS, SKEW)
    elif tl.program_id(0) < leftovers.starts:
        start = _start_of_sequence(sequences, tokens, channels, FORM.width)
        _convolve_gathered(x, weight, cache, sequences, y, start, tokens, channels, FORM)
    else:
        ends = _ends_of_rows(program + leftovers.ends, tokens, channels)
        _convolve_gathered(x, weight, cache, sequences, y, ends, tokens, channels, FORM)


@triton.jit
def _is_inner(own: tl.tensor, channels: tl.tensor) -> tl.tensor:
    return (own >= _MARGIN) & (own + _MARGIN <= channels)


@triton.jit
def _convolve_quads(
    x: Strided,
    weight: tl.tensor,
    owners: Strided,
    y: tl.tensor,
    first: tl.tensor,
    tokens: tl.tensor,
    own: tl.tensor,
    channels: tl.tensor,
    FORM: tl.constexpr,
    TOKENS: tl.constexpr,
    SKEW: tl.constexpr,
) -> None:
    """`own` is each thread's first channel in a row that does not drift, as row `first` does not."""
    KEPT: tl.constexpr = FORM.width - 1
    token = first + tl.arange(0, TOKENS)
    has_rows = (token >= KEPT) & (token < tokens)
    oldest_owner = tl.load(address(owners, (token - KEPT,)), has_rows, 0)
    newest_owner = tl.load(address(owners, (token,)), has_rows, -1)

    is_inner, remaining = _is_inner(own, channels), tl.minimum(tokens - first, TOKENS).to(tl.int32)
    rows, source = (), x.data + (first - KEPT) * x.strides[0] + own
    for i in tl.static_range(-KEPT, TOKENS):
        rows = rows + (_load_seven(source, is_inner & (first > 0 if i < 0 else i < remaining), i * SKEW & 3),)
        source += x.strides[0]
    taps = ()
    for i in tl.static_range(-3, 4):
        pointers = weight + (own + i) * FORM.width + tl.arange(0, FORM.width)[None, :]
        taps = taps + (columns_of(tl.load(pointers, is_inner), own.shape[0], FORM.halvings),)

    wanted = tl.where(is_inner, tl.sum((oldest_owner == newest_owner).to(tl.int32) << tl.arange(0, TOKENS)), 0)
    target = y + first * channels + own
    for i in tl.static_range(TOKENS):
        _store_quad(target, (wanted & (1 << i)) != 0, taps, rows[i : i + FORM.width], i * SKEW & 3, FORM)
        target += channels


@triton.jit
def _quad_at(start: tl.tensor) -> tl.tensor:
    return tl.multiple_of(start + tl.arange(0, 4)[None, :], [1, 8])


@triton.jit
def _load_seven(own: tl.tensor, wanted: tl.tensor, DRIFT: tl.constexpr) -> tl.tuple:
    """A row's channels from three before `own`, which lies DRIFT into its quad, to three after."""
    elements = ()
    for start in tl.static_range(-4, 8, 4):
        # The compiler drops a load that holds none of them.
        elements = elements + columns_of(tl.load(_quad_at(own + (start - DRIFT)), wanted), own.shape[0], 2)
    return elements[DRIFT + 1 : DRIFT + 8]


@triton.jit
def _store_quad(
    own: tl.tensor, wanted: tl.tensor, taps: tl.tuple, rows: tl.tuple, DRIFT: tl.constexpr, FORM: tl.constexpr
) -> None:
    results = ()
    for i in tl.static_range(3 - DRIFT, 7 - DRIFT):
        factors, inputs = (), ()
        for tap in tl.static_range(len(rows)):
            factors, inputs = factors + (taps[i][tap].to(tl.float32),), inputs + (rows[tap][i],)
        results = results + (convolve(factors, inputs, None, FORM),)
    quad = tl.join(tl.join(results[0], results[2]), tl.join(results[1], results[3]))
    tl.store(_quad_at(own - DRIFT), quad.reshape(own.shape[0], 4), wanted)


@triton.jit
def _start_of_sequence(sequences: Sequences, tokens: tl.tensor, channels: tl.tensor, WIDTH: tl.constexpr) -> tl.tuple:
    """This program's tokens, its channels, and which of those it takes."""
    blocks, position = tl.cdiv(channels, _START_CHANNELS), tl.arange(0, WIDTH)[:, None]
    sequence = tl.program_id(0) // blocks
    token = tl.load(address(sequences.starts, (sequence,))).to(tl.int64) + position
    channel = tl.program_id(0) % blocks * _START_CHANNELS + tl.arange(0, _START_CHANNELS)[None, :]
    is_token = (position < WIDTH - 1) & (token >= 0) & (token < tokens)
    is_own = tl.load(address(sequences.owners, (token,)), is_token, -1) == sequence
    return tl.where(is_token, token, tokens), channel, is_own & (channel < channels)


@triton.jit
def _ends_of_rows(number: tl.tensor, tokens: tl.tensor, channels: tl.tensor) -> tl.tuple:
    """Likewise: the channels that no thread's quad holds. A sequence's start gives some the same bits too."""
    token = number.to(tl.int64) * _END_TOKENS + tl.arange(0, _END_TOKENS)[:, None]
    place = tl.arange(0, 4 * _MARGIN)[None, :]
    channel = tl.where(place < 2 * _MARGIN, place, channels - 4 * _MARGIN + place)
    own = (channel + (token * channels & 3)) & -4
    return token, channel, (token < tokens) & ~_is_inner(own, channels)


@triton.jit
def _convolve_gathered(
    x: Strided,
    weight: tl.tensor,
    cache: Strided,
    sequences: Sequences,
    y: tl.tensor,
    part: tl.tuple,
    tokens: tl.tensor,
    channels: tl.tensor,
    FORM: tl.constexpr,
) -> None:
    token, channel, wanted = part
    taps = ()
    for tap in tl.static_range(tl.constexpr(FORM.width)):
        taps = taps + (tl.load(weight + channel * FORM.width + tap, channel < channels).to(tl.float32),)
    inputs = gather_inputs(x, cache, sequences, token, tokens, channel, wanted, FORM.width - 1)
    tl.store(y + token * channels + channel, convolve(taps, inputs, None, FORM), wanted)
