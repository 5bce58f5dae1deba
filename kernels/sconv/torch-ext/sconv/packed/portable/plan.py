"""The one launch of prefill, and that of decode."""

from ..._runtime import Operand, Plan, Strided, varying
from ...portable import tiles
from ...portable.launch import launch
from ...portable.taps import form_of
from ..op import Decode, Prefill
from .decode import Tracking, decode
from .prefill import Sequences, convolve_packed


def build(plan: Plan, call: Prefill | Decode) -> None:
    if isinstance(call, Prefill):
        _prefill(plan, call)
    else:
        _decode(plan, call)


def _prefill(plan: Plan, call: Prefill) -> None:
    tokens, channels = call.x.shape[0], call.weight.shape[0]
    tile = tiles.prefill_tile(tokens, call.slots.shape[0], channels, call.x.element_size())
    has_history = None if call.ignores_mask else _vector(call.cache_mask)
    launch(
        plan,
        convolve_packed,
        tile.programs(tokens, channels),
        tile.warps,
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
        UNIT=_unit(call),
    )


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
