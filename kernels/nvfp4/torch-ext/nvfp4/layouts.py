"""How a matrix and its block scales are stored."""

from enum import IntEnum
from typing import NamedTuple

from ._runtime import AnyTensor, UnsupportedError, cdiv, checked_flag

BLOCK = 16  # elements that share a scale
TILE_ROWS = 128  # in a tile of the 128x4 layout


class SfLayout(IntEnum):
    layout_128x4 = 0
    layout_8x4 = 1
    layout_linear = 2


def layout_from_flags(is_swizzled: bool, is_8x4: bool) -> int:
    is_swizzled = checked_flag("is_sf_swizzled_layout", is_swizzled)
    is_8x4 = checked_flag("is_sf_8x4_layout", is_8x4)
    if is_8x4 and not is_swizzled:
        raise UnsupportedError(
            f"is_sf_8x4_layout is {is_8x4!r}, which needs is_sf_swizzled_layout, got {is_swizzled!r}"
        )
    return int(SfLayout.layout_8x4 if is_8x4 else SfLayout.layout_128x4 if is_swizzled else SfLayout.layout_linear)


def round_up(size: int, step: int) -> int:
    return cdiv(size, step) * step


def scale_shape(rows: int, blocks: int, layout: int) -> tuple[int, int]:
    if layout == SfLayout.layout_linear:
        return rows, blocks
    return round_up(rows, 8 if layout == SfLayout.layout_8x4 else TILE_ROWS), round_up(blocks, 4)


class Matrix(NamedTuple):
    """An operand of a product: uint8 codes with their flat scales, or 16-bit values with none."""

    data: AnyTensor
    scales: AnyTensor = None
    layout: int = 0

    @property
    def rows(self) -> int:
        return self.data.shape[0]

    @property
    def depth(self) -> int:
        return self.data.shape[1] * (1 if self.scales is None else 2)

    def part(self, rows: slice) -> "Matrix":
        """`rows` must start on a tile of scales."""
        if self.scales is None:
            return Matrix(self.data[rows])
        _, width = scale_shape(self.rows, self.depth // BLOCK, self.layout)
        return Matrix(self.data[rows], self.scales[rows.start * width :], self.layout)


def row_chunks(rows: int, parts: int) -> list[slice]:
    """At most `parts` chunks that start on tiles of scales. The last takes the remainder, and none is empty."""
    step = max(TILE_ROWS, rows // parts // TILE_ROWS * TILE_ROWS)
    count = int(min(parts, cdiv(rows, step)))
    return [slice(chunk * step, rows if chunk == count - 1 else (chunk + 1) * step) for chunk in range(count)]
