"""How a layer's bytes lie: the layout of its scales, and the order of its nibbles.

Where N is a multiple of 128 and K of 64, tiled scales have the shape of linear ones, and not every writer says which
it wrote. The values usually do. Nothing in them shows the order of the nibbles.
"""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from ..layouts import BLOCK, TILE_ROWS, SfLayout, round_up, scale_shape
from .declarations import Declared
from .dialects import COMPRESSED_TENSORS, MODELOPT, TORCHAO, Dialect
from .evidence import dependences
from .stored import Stored

LINEAR, TILED = SfLayout.layout_linear, SfLayout.layout_128x4
PADDING = 16  # writers pad rows to a multiple of this, and ModelOpt's `row_col` also the columns of both tensors
_SUSPECT, _CERTAIN = 4, 5  # standard deviations


class Scales(NamedTuple):
    stored: Stored
    layout: SfLayout
    width: int  # of a row, with its padding

    def rows(self, start: int, stop: int) -> Tensor:
        """Linear, whatever is stored. `start` must begin a tile."""
        if self.layout == LINEAR:
            return self.stored.rows(start, stop, self.width)
        tiles = self.stored.rows(start, round_up(stop, TILE_ROWS), self.width)
        return in_linear_order(tiles).reshape(tiles.shape)[: stop - start]


def in_linear_order(tiled: Tensor) -> Tensor:
    """A view of 128x4 scales [R, C] whose elements come in linear order."""
    return tiled.view(tiled.shape[0] // TILE_ROWS, tiled.shape[1] // 4, 32, 4, 4).transpose(1, 3)


def arrange(codes: Stored, scales: Stored, dialect: Dialect, declared: Declared) -> tuple[Scales, bool]:
    """The scales, and whether the even element is in the high nibble."""
    layout = dialect.layout if declared.layout is None else declared.layout
    readings = _readings(codes, scales, dialect, layout)
    chosen = readings[0] if len(readings) == 1 else _choose(codes, readings[0], readings[1], dialect, declared)
    if layout is not None and not declared.layout_is_callers:
        _refuse_contradiction(codes, chosen, _readings(codes, scales, dialect, None))
    if declared.high_nibble_first is not None:
        return chosen, declared.high_nibble_first
    if dialect is MODELOPT and chosen.layout == TILED and declared.layout is None:
        linear_shape = [codes.shape[0], 2 * codes.shape[1] // BLOCK]
        sign = "by its values" if len(readings) > 1 else f"linear is {linear_shape}, got {list(scales.shape)}"
        raise ValueError(
            f"{scales.key} is tiled 128x4 ({sign}), and nothing says who wrote it. Pass the checkpoint's path, whose "
            'header or config may, or scale_layout="128x4": alone for ModelOpt, and with high_nibble_first=True for '
            "ComfyUI and LTX-2"
        )
    return chosen, False


def looks_tiled(codes: Stored, scales: Stored) -> bool:
    """Whether scales of the linear shape are tiled all the same."""
    rows, width = scales.shape
    if scale_shape(rows, width, TILED) != (rows, width):
        return False
    return _decides(*dependences(codes, [Scales(scales, layout, width).rows for layout in (TILED, LINEAR)]))


def _readings(codes: Stored, scales: Stored, dialect: Dialect, layout: SfLayout | None) -> list[Scales]:
    """Those that the shape allows, linear first."""
    rows, blocks = codes.shape[0], 2 * codes.shape[1] // BLOCK
    layouts = (LINEAR, TILED) if layout is None else (layout,)
    widths = (blocks, round_up(blocks, PADDING)) if dialect is MODELOPT and rows % PADDING == 0 else (blocks,)
    readings = {}
    for candidate in layouts:
        for height, width in (scale_shape(rows, stored_blocks, candidate) for stored_blocks in widths):
            shapes: list[tuple[int, ...]] = [(height, width)]
            if candidate == TILED:
                shapes = [(height // 4, width * 4)] if dialect is TORCHAO else [*shapes, (height * width,)]
            reading = Scales(scales, candidate, width)
            is_widened = width > scale_shape(rows, blocks, candidate)[1]
            # Further columns that are not zeros are no padding.
            if scales.shape in shapes and not (is_widened and reading.rows(0, min(rows, PADDING))[:, blocks:].any()):
                readings[candidate] = reading
    if not readings:
        wanted = " or ".join(f"{list(scale_shape(rows, blocks, each))} in {each.name}" for each in layouts)
        raise ValueError(f"{scales.key} must have shape {wanted}, got {list(scales.shape)}")
    return list(readings.values())


def _decides(evidence: float, against: float) -> bool:
    return evidence > max(_CERTAIN, 2 * against)


def _refuse_contradiction(codes: Stored, declared: Scales, readings: list[Scales]) -> None:
    for other in readings:
        if other.layout != declared.layout and _decides(*dependences(codes, (other.rows, declared.rows))):
            raise ValueError(
                f"{declared.stored.key} is declared to be in {declared.layout.name}, but its values are in "
                f"{other.layout.name}. Pass scale_layout, and high_nibble_first if that is misdeclared too"
            )


def _choose(codes: Stored, linear: Scales, tiled: Scales, dialect: Dialect, declared: Declared) -> Scales:
    if linear.width == 0 or codes.shape[0] == 0:
        return linear
    for_linear, for_tiled = dependences(codes, (linear.rows, tiled.rows))
    if _decides(for_tiled, for_linear):
        return tiled
    if _decides(for_linear, for_tiled):
        return linear
    doubt = (
        f"{linear.stored.key} ({linear.stored.dtype}) may be linear or tiled, and neither a config nor its values say "
        'which. Pass scale_layout="linear" or "128x4"'
    )
    if declared.post_processed or declared.high_nibble_first:
        raise ValueError(doubt)
    # compressed-tensors writes e4m3, always linear. FastVideo writes tiled bytes under the same names.
    if dialect is COMPRESSED_TENSORS and linear.stored.dtype != torch.uint8:
        return linear
    if for_tiled > max(_SUSPECT, for_linear):
        raise ValueError(doubt)
    warnings.warn(f"{doubt}. Reading it as linear.", RuntimeWarning, stacklevel=1)
    return linear
