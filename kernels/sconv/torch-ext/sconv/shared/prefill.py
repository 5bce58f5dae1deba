"""The convolution over packed sequences."""

import triton
import triton.language as tl
from torch import Tensor

from . import tiles
from .addressing import address, load_inputs, locate, view
from .launch import await_inputs, launch
from .taps import convolve, form_of, load_taps

# More at a time would cost every program registers, though few meet a boundary.
_BOUNDARY_TOKENS = tl.constexpr(2)


def convolve_packed(
    x: Tensor, weight: Tensor, cache: Tensor, cache_mask: Tensor | None, slots: Tensor, starts: Tensor, owners: Tensor,
    y: Tensor, silu: bool, residual: bool,
) -> None:  # fmt: skip
    tokens, channels = x.shape
    tile = tiles.prefill_tile(tokens, slots.shape[0], channels, x.element_size())
    launch(
        _convolve_packed, tile.programs(tokens, channels), x,
        view(x), weight, view(cache), view(cache_mask), view(slots), view(starts), view(owners), y, tokens, channels,
        form_of(weight, tile.span, silu, residual), tile.rows, tile.channels, warps=tile.warps,
    )  # fmt: skip


@triton.jit(do_not_specialize=["tokens"])
def _convolve_packed(
    x: tl.tuple, weight: tl.tensor, cache: tl.tuple, cache_mask: tl.tuple, slots: tl.tuple, starts: tl.tuple,
    owners: tl.tuple, y: tl.tensor, tokens: tl.tensor, channels: tl.tensor,
    FORM: tl.constexpr, TOKENS: tl.constexpr, CHANNELS: tl.constexpr, OVERLAPS: tl.constexpr,
) -> None:  # fmt: skip
    """A tile that lies inside one sequence, with the rows before it, loads each row once and needs no other lookup."""
    KEPT: tl.constexpr = FORM.width - 1
    block, channel = locate(channels, CHANNELS, FORM.span)
    first = block * TOKENS
    in_range = channel < channels
    is_whole = (first >= KEPT) & (first + TOKENS <= tokens)
    await_inputs(OVERLAPS)

    oldest_owner = tl.load(address(owners, (first - KEPT,)), is_whole, 0)
    newest_owner = tl.load(address(owners, (first + (TOKENS - 1),)), is_whole, -1)
    # Requested before the owners arrive, so that the two waits overlap.
    rows, source, wanted = (), address(x, (first - KEPT, channel)), is_whole & in_range
    for _ in tl.static_range(KEPT + TOKENS):
        rows = rows + (tl.load(source, wanted),)
        source += x[1]
    taps = load_taps(weight, channels, FORM, CHANNELS)

    if oldest_owner == newest_owner:
        target = y + first * channels + channel
        for i in tl.static_range(TOKENS):
            tl.store(target, convolve(taps, rows[i : i + FORM.width], None, FORM), in_range)
            target += channels
    else:
        for offset in range(0, tl.minimum(tokens - first, TOKENS).to(tl.int32), _BOUNDARY_TOKENS):
            token = first + offset + tl.arange(0, _BOUNDARY_TOKENS)[:, None]
            inputs = _gather_inputs(x, cache, cache_mask, slots, starts, owners, token, tokens, channel, in_range, KEPT)
            tl.store(y + token * channels + channel, convolve(taps, inputs, None, FORM), (token < tokens) & in_range)


@triton.jit
def _gather_inputs(
    x: tl.tuple, cache: tl.tuple, cache_mask: tl.tuple, slots: tl.tuple, starts: tl.tuple, owners: tl.tuple,
    token: tl.tensor, tokens: tl.tensor, channel: tl.tensor, in_range: tl.tensor, KEPT: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Each tap's inputs for tokens of any sequences."""
    is_token = token < tokens
    sequence = tl.load(address(owners, (token,)), is_token, 0)
    start = tl.load(address(starts, (sequence,)))
    slot = tl.load(address(slots, (sequence,)))
    has_history = slot >= 0
    if cache_mask is not None:
        has_history &= tl.load(address(cache_mask, (sequence,)))
    new = address(x, (start, channel))
    old = address(cache, (slot,)) + channel.to(tl.int64) * cache[3]
    inputs = ()
    for tap in tl.static_range(KEPT + 1):
        position = token - start + (tap - KEPT)
        inputs = inputs + (load_inputs(new, x[1], old, cache[2], KEPT, position, is_token & in_range, has_history),)
    return inputs
