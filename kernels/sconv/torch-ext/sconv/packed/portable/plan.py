"""The one launch of prefill, and that of decode."""

from typing import Any

from ..._runtime import Operand, Plan, Strided, is_aligned, varying
from ...portable import tiles
from ...portable.launch import launch
from ...portable.taps import form_of
from ..op import Decode, Prefill
from .decode import Tracking, decode
from .prefill import Sequences, convolve_packed
from .skewed import convolve_skewed, count_leftovers


def build(plan: Plan, call: Prefill | Decode) -> None:
    if isinstance(call, Prefill):
        _prefill(plan, call)
    else:
        _decode(plan, call)


def _prefill(plan: Plan, call: Prefill) -> None:
    tokens, sequences, channels = call.x.shape[0], call.slots.shape[0], call.weight.shape[0]
    own_arguments: dict[str, Any]
    # AMD's compiler takes minutes over the skewed kernel.
    if plan.device.backend != "hip" and _suits_quads(call) and (tile := tiles.skewed_tile(tokens, sequences, channels)):
        kernel, more_programs = convolve_skewed, sum(leftovers := count_leftovers(tokens, sequences, channels))
        own_arguments = {"leftovers": varying(leftovers), "SKEW": channels % 4}
    else:
        tile = tiles.prefill_tile(tokens, sequences, channels, call.x.element_size())
        kernel, more_programs, own_arguments = convolve_packed, 0, {"UNIT": _unit(call)}
    has_history = None if call.ignores_mask else _vector(call.cache_mask)
    launch(
        plan,
        kernel,
        tile.programs(tokens, channels) + more_programs,
        tile.warps,
        tile.registers,
        x=Strided.of(call.x),
        weight=call.weight,
        cache=Strided.of(call.cache),
        sequences=Sequences(has_history, _vector(call.slots), _vector(call.starts), _vector(call.owners)),
        y=call.y,
        tokens=tokens,
        channels=channels,
        FORM=form_of(call.weight, tile.span, call.activation is not None, call.residual),
        TOKENS=tile.rows,
        CHANNELS=tile.channels,
        **own_arguments,
    )


def _suits_quads(call: Prefill) -> bool:
    """Whether `convolve_skewed` can take it."""
    x, (channels, width) = call.x, call.weight.shape
    if channels % 2 == 0 or x.element_size() != 2 or width not in (2, 4) or not call.weight.is_contiguous():
        return False
    return x.stride(1) == 1 and x.stride(0) % 4 == channels % 4 and is_aligned(x, 0) and is_aligned(call.y, 0)


def _unit(call: Prefill | Decode) -> int:
    """The largest power of two that divides every row's start, or 1 if Triton will find that by itself."""
    sizes = (call.weight.shape[0], call.x.stride(0), *call.cache.strides[:2])
    return next(unit for unit in (16, 8, 4, 2, 1) if all(size % unit == 0 for size in sizes)) % 16 or 1


def _decode(plan: Plan, call: Decode) -> None:
    batch, channels = call.x.shape[0], call.weight.shape[0]
    tile, unit, tracking = tiles.decode_tile(channels), _unit(call), None
    span = min(tile.span, unit) if unit > 1 else tile.span  # a thread's taps are those of one load's channels
    if call.track_mask is not None:
        rows = min(call.track_mask.shape[0], call.track_slots.shape[0])
        tracking = Tracking(_vector(call.track_mask), _vector(call.track_slots), varying(rows))
    launch(
        plan,
        decode,
        tile.programs(batch, channels),
        tile.warps,
        x=Strided.of(call.x),
        weight=call.weight,
        cache=Strided.of(call.cache),
        slots=_vector(call.slots),
        cache_mask=_vector(call.cache_mask),
        tracking=tracking,
        y=call.y,
        batch=batch,
        channels=channels,
        FORM=form_of(call.weight, span, call.activation is not None, call.residual),
        ROWS=tile.rows,
        CHANNELS=tile.channels,
        UNIT=unit,
    )


def _vector(x: Operand) -> Strided:
    """A mask may be [B, 1, 1]."""
    return Strided(x, x.strides[:1])
