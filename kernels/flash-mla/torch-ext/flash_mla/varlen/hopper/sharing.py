"""How a launch's loops are shared among the multiprocessors."""

from typing import NamedTuple

import torch

from ..._runtime import Device, cdiv
from .merge import MOST_PARTS
from .variants import Shape, Variant, count_tiles, count_units

# Writing an item's partial results and merging them takes about as long as meeting this many rows.
_PART_ROWS = 512
# Each multiprocessor gets a further item only for so many rows, and at most so many items.
_WAVE_ROWS, _MOST_WAVES = 2048, 4
_MOST_PARTIAL_BYTES = 56 << 20


class Sharing(NamedTuple):
    units: int
    parts: int  # into which every tile's loop is cut
    is_queued: bool  # whether there are likely to be more items than programs


def share(shape: Shape, variant: Variant, device: Device) -> Sharing:
    tiles, programs = count_tiles(shape, variant), device.multiprocessors * variant.residents
    parts = _count_parts(shape, variant, tiles, device.multiprocessors)
    return Sharing(count_units(shape, variant), parts, tiles * parts > programs)


def _count_parts(shape: Shape, variant: Variant, tiles: int, programs: int) -> int:
    """Loops are cut up where there are too few to keep every multiprocessor busy to the end."""
    longest = shape.queries * shape.group if variant.of_keys else shape.keys
    if longest <= _PART_ROWS or tiles > _MOST_WAVES * programs // 2:
        return 1
    is_triangle = shape.is_triangle
    rows = tiles * longest // (2 if is_triangle else 1)
    waves = max(rows // (programs * _WAVE_ROWS), 1)
    if is_triangle and rows > programs * _PART_ROWS:
        waves *= 2  # its short loops fill the gaps that its long ones leave
    if variant.of_keys:
        elements = shape.keys * (shape.key_dim + shape.value_dim)
    else:
        elements = shape.queries * shape.group * max(shape.key_dim, shape.value_dim)
    affordable = _MOST_PARTIAL_BYTES // (shape.batch * shape.kv_heads * elements * torch.float32.itemsize)
    parts = min(min(waves, _MOST_WAVES) * programs // tiles, cdiv(longest, 128), affordable, MOST_PARTS.value)

    def duration(parts: int) -> int:
        item = longest // parts + (_PART_ROWS if parts > 1 else 0)
        if is_triangle:
            return max(item, (rows + tiles * (parts - 1) * _PART_ROWS) // programs)
        return cdiv(tiles * parts, programs) * item

    return parts if parts > 1 and duration(parts) < duration(1) else 1
