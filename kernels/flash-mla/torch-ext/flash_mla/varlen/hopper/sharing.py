"""How a launch's loops are shared among the multiprocessors."""

from typing import NamedTuple

from ..._runtime import Device
from ..parts import count_parts
from ..shapes import Shape
from .variants import MOST_TURNS, ONE_STEP, Variant, count_tiles, count_units


class Sharing(NamedTuple):
    units: int
    parts: int  # into which every tile's loop is cut
    is_queued: bool  # whether there are likely to be so many items that a queue is worth its launch


def share(shape: Shape, variant: Variant, device: Device) -> Sharing:
    units = count_units(shape, variant)
    if variant.short:
        return Sharing(units, 1, True)
    tiles, programs = count_tiles(shape, variant), device.multiprocessors * variant.residents
    parts = count_parts(shape, variant.of_keys, tiles, device.multiprocessors)
    turns = MOST_TURNS if variant.readers == variant.residents == 1 and shape.keys <= ONE_STEP else 1
    return Sharing(units, parts, tiles * parts > programs * turns)
