"""The one launch of each call that copies windows."""

from typing import Any

from ..._runtime import Operand, Plan, Strided
from ...portable import tiles
from ...portable.launch import launch
from ..op import Accept, Gather, Save, Update
from .kernels import Tracking, save_draft_windows, store_accepted_windows, store_chosen_rows, store_final_windows


def build(plan: Plan, call: Update | Gather | Save | Accept) -> None:
    _, kept, channels = call.cache.shape
    tile = tiles.window_tile(kept)

    def copy(kernel: Any, count: int, /, **arguments: Any) -> None:
        """Add a launch for `count` windows."""
        launch(
            plan,
            kernel,
            count * tile.programs(kept, channels),
            tile.warps,
            cache=Strided.of(call.cache),
            slots=Strided.of(call.slots),
            **arguments,
            channels=channels,
            KEPT=kept,
            ROWS=tile.rows,
            CHANNELS=tile.channels,
        )

    if isinstance(call, Update):
        x, has_history, starts = map(Strided.of, (call.x, call.has_history, call.starts))
        copy(store_final_windows, call.has_history.shape[0], x=x, has_history=has_history, starts=starts)
    elif isinstance(call, Gather):
        x, rows, mask = map(Strided.of, (call.x, call.rows, call.mask))
        copy(store_chosen_rows, call.mask.shape[0], x=x, rows=rows, mask=mask)
    elif isinstance(call, Save):
        drafts, windows = _by_sequence(call.drafts, call.batch), Strided.of(call.windows)
        count, out_rows = call.length, Strided.of(call.rows)
        copy(save_draft_windows, call.batch * count, drafts=drafts, windows=windows, out_rows=out_rows, count=count)
    else:
        batch, tracked = call.slots.shape[0], (call.crossed, call.track_steps, call.track_slots)
        tracking = Tracking(*map(Strided.of, tracked)) if call.tracks else None
        drafts, accepted = _by_sequence(call.drafts, batch), Strided.of(call.accepted)
        copy(store_accepted_windows, batch, drafts=drafts, accepted=accepted, tracking=tracking)


def _by_sequence(drafts: Operand, batch: int) -> Strided:
    """As [batch, tokens, channels], if it is flat."""
    if drafts.ndim == 3:
        return Strided.of(drafts)
    tokens = int(drafts.shape[0] // batch) if batch else 0
    return Strided(drafts, (tokens * drafts.strides[0], *drafts.strides))
