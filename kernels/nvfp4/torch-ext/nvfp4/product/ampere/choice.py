"""Which form takes a product: cuBLAS by a rule, and otherwise the one with the least estimated time.

Times are in microseconds, fitted on an H200 that ran this code. Only their order matters.
"""

import functools
import math
from typing import NamedTuple

from ..._runtime import Device, cdiv
from ..few_rows.plan import FewRows, count_programs, form_of
from ..widen import STEP
from .layouts import COLUMNS

_LAUNCH_TIME = 2.0
_MOST_SPLITS = 16
_MOST_ESTIMATED_ROWS = 1 << 16
_MOST_STAGES = 4
# Beyond these rows, a card with tcgen05 is far faster by that than by warp-level MMA.
MOST_ROWS_BESIDE_TCGEN05 = 256


class Tile(NamedTuple):
    """A constexpr."""

    rows: int
    steps: int  # in a stage
    stages: int
    parts: int  # warps along the depth
    across: int  # and along the columns

    @property
    def warps(self) -> int:
        return self.parts * self.across


# A warp reads all of x for its steps, so with few rows the warps part the depth rather than the columns.
_TILES = (
    Tile(16, steps=4, stages=3, parts=4, across=1),
    Tile(32, steps=2, stages=2, parts=2, across=2),
    Tile(64, steps=1, stages=3, parts=1, across=4),
    Tile(128, steps=1, stages=2, parts=1, across=4),
)


class Tiles(NamedTuple):
    tile: Tile
    splits: int


class Layer(NamedTuple):
    """All that the choice depends on, but for the rows and the device."""

    columns: int
    depth: int
    is_packed: bool  # the activations are NVFP4
    is_direct: bool  # they are aligned for the products to read


def has_tcgen05(device: Device) -> bool:
    return 100 <= device.capability < 120


def fewest_rows_for_cublas(depth: int, device: Device) -> int | None:
    """Decoding the weights costs about 210 / rows of cuBLAS's own time, and finishing its sums 490 / depth.

    That follows from these cards' ratio of arithmetic to bandwidth. Together they may add a fifth.
    """
    if has_tcgen05(device):
        return MOST_ROWS_BESIDE_TCGEN05 + 1 if depth >= 1024 else None
    left = 0.2 - 490 / depth
    return math.ceil(210 / left) if left > 0 else None


def tiles_for(device: Device) -> list[Tile]:
    """With more stages, if two programs can then share a multiprocessor. Each also takes 1 KiB."""
    tiles = []
    for tile in _TILES:
        stage_bytes = tile.steps * STEP.value * (2 * tile.rows + COLUMNS.value * 9 // 16)
        fitting = (device.shared_memory - 1024) // 2 // stage_bytes
        tiles.append(tile._replace(stages=max(tile.stages, min(fitting, _MOST_STAGES))))
    return tiles


def _time_in_tiles(layer: Layer, rows: int, choice: Tiles, multiprocessors: int) -> float:
    tile, splits = choice
    jobs = cdiv(rows, tile.rows) * cdiv(layer.columns, COLUMNS.value) * splits
    steps = cdiv(cdiv(layer.depth, tile.steps * STEP.value), splits) * tile.steps
    # A program that is alone leaves its multiprocessor idle while it waits.
    time = max(cdiv(jobs, multiprocessors), 1.4) * (steps * (0.11 + 0.0044 * tile.rows) + 0.5 + 0.008 * tile.rows)
    if layer.is_packed or not layer.is_direct:
        time += _LAUNCH_TIME
    return time if splits == 1 else time + _LAUNCH_TIME + 3e-6 * splits * rows * layer.columns


@functools.lru_cache(4096)
def _best(layer: Layer, rows: int, device: Device) -> FewRows | Tiles:
    times: dict[FewRows | Tiles, float] = {}
    if layer.is_direct and rows <= 32:
        height = min(rows, 16)
        each = cdiv(count_programs(layer.columns) * cdiv(rows, height), device.multiprocessors)
        if height == 8:
            return form_of(height, each, layer.depth)
        times[form_of(height, each, layer.depth)] = each * layer.depth / STEP.value * 0.065
    for tile in tiles_for(device):
        if tile.rows >= min(rows, 64):
            for splits in range(1, max(1, min(layer.depth // (4 * STEP.value), _MOST_SPLITS)) + 1):
                times[Tiles(tile, splits)] = _time_in_tiles(layer, rows, Tiles(tile, splits), device.multiprocessors)
    return min(times, key=times.__getitem__)


def choose(layer: Layer, rows: int, device: Device) -> FewRows | Tiles:
    """`rows` is only compared with constants, so that one plan serves a range of them."""
    edge = 8
    while edge < _MOST_ESTIMATED_ROWS and rows > edge:
        edge += max(min(edge, 64), edge // 1024 * 128)
    choice = _best(layer, edge, device)
    return choice._replace(splits=1) if isinstance(choice, Tiles) and rows > edge else choice
