"""The tile for a call. Each job then takes the least of its heights that holds its rows."""

from typing import NamedTuple

from ...product.hopper.jobs import Tile
from ...product.widen import SPAN
from ..layer import Layer


class Form(NamedTuple):
    tile: Tile
    heights: tuple[int, ...]
    box: int  # rows in one copy by TMA
    programs: int  # on a multiprocessor

    @property
    def is_short(self) -> bool:
        """Such tiles wait for their decoding. They store from registers, in any order, and so can arrange the rows."""
        return self.programs > 1


def _form(
    heights: tuple[int, ...], box: int, programs: int, *, steps: int, x: int, weights: int, staging: int = 0
) -> Form:
    return Form(Tile(heights[-1], 128, SPAN.value, steps, x, weights, staging), heights, box, programs)


# By the most routes that an expert may have on average. Their counts scatter, and a second tile decodes all again.
_SHORT = {
    8: _form((8, 16), 8, 2, steps=4, x=4, weights=4),
    22: _form((16, 24, 32), 8, 2, steps=4, x=2, weights=4),
    56: _form((16, 32, 48, 64), 16, 2, steps=1, x=4, weights=4),
}
_TALL = _form((64, 128, 192, 256, 288), 32, 1, steps=1, x=4, weights=3, staging=16)


def choose(call: Layer) -> Form:
    return next((form for rows, form in _SHORT.items() if call.is_within(rows)), _TALL)
