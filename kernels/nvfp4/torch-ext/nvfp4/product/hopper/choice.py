"""Which kernel and tile take a product: the one with the least estimated time.

Times are in microseconds, fitted on an H200 with a cold L2. Only their order matters.
"""

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ..._runtime import cdiv
from ..few_rows.plan import FewRows, count_programs, form_of
from ..widen import SPAN
from .jobs import Tile

_BYTES_IN_A_MICROSECOND = 3.6e6
# Another choice means another plan, and often another binary, so it must gain this much.
_LEAST_GAIN = 1.03
_MOST_SPLITS = 16
# A long product runs at the card's limit of power, where each further decoding of the weights costs time.
_MOST_WAVES_OF_SHORT_TILES = 4
_LEAST_EXCHANGED_WAVES = 8
# Choices are made for these rows, then for up to 64 sizes in each octave. Each range may need so many kinds of tile.
_FIRST_EDGES = (*range(512, 0, -16), 8)
_MOST_BINARIES = 8
_MOST_ESTIMATED_ROWS = 1 << 16


class Layer(NamedTuple):
    """All that the choice depends on, but for the rows."""

    columns: int
    depth: int
    is_packed: bool  # the activations are NVFP4
    is_direct: bool  # they are aligned for the products to read
    multiprocessors: int

    @property
    def must_arrange(self) -> bool:
        return self.is_packed or not self.is_direct

    @property
    def read_time(self) -> float:
        return self.columns * self.depth * 9 / 16 / _BYTES_IN_A_MICROSECOND


class Tiles(NamedTuple):
    tile: Tile
    is_arranged: bool
    programs: int  # on a multiprocessor
    splits: int = 1
    whole_tiles: int = 0  # before those that are split


Choice = FewRows | Tiles
Binary = tuple[Tile, bool] | None  # and whether it is arranged; None stands for all of `FewRows`


def _wide(rows: int, *, steps: int = 1, x: int, weights: int, staging: int) -> Tile:
    return Tile(rows, 128, SPAN.value, steps, x, weights, staging)


def _narrow(rows: int, *, steps: int = 1, x: int, weights: int, staging: int) -> Tile:
    return Tile(rows, 64, 2 * SPAN.value, steps, x, weights, staging)


# These wait for their own decoding more than for the tensor cores, so two programs share a multiprocessor.
SHORT_TILES = (
    _wide(16, steps=4, x=2, weights=3, staging=8),
    _wide(32, steps=4, x=2, weights=3, staging=16),
    _wide(64, x=4, weights=3, staging=16),
)
USUAL_TILE = _wide(256, x=4, weights=2, staging=48)
TILES = (
    _wide(32, steps=4, x=5, weights=4, staging=16),
    *(_wide(rows, steps=4, x=3, weights=4, staging=16) for rows in (48, 64)),
    *(_wide(rows, steps=2, x=5, weights=3, staging=16) for rows in (80, 96)),
    *(_wide(rows, steps=2, x=4, weights=3, staging=32) for rows in (112, 128)),
    *(_wide(rows, x=6, weights=3, staging=16) for rows in (144, 160)),
    *(_wide(rows, x=5, weights=3, staging=32) for rows in (176, 192)),
    *(_wide(rows, x=5, weights=3, staging=16) for rows in (208, 224, 240)),
    USUAL_TILE,
    *(_wide(rows, x=4, weights=3, staging=16) for rows in (272, 288)),
    *(_wide(rows, x=4, weights=2, staging=24) for rows in (304, 320)),
    _narrow(16, steps=4, x=3, weights=4, staging=8),
    _narrow(32, steps=4, x=3, weights=3, staging=16),
    _narrow(64, steps=2, x=4, weights=3, staging=32),
    _narrow(96, x=5, weights=3, staging=32),
    _narrow(128, x=4, weights=3, staging=32),
    _narrow(160, x=4, weights=2, staging=16),
    _narrow(192, x=3, weights=3, staging=16),
)


def _few_rows(layer: Layer, rows: int) -> tuple[float, FewRows]:
    height = 8 if rows <= 8 else 16
    each = cdiv(count_programs(layer.columns) * cdiv(rows, height), layer.multiprocessors)
    span_time = 0.18 if height == 8 else 0.215 if layer.is_packed else 0.26
    time = 6.8 + max(layer.read_time, each * cdiv(layer.depth, SPAN.value) * span_time)
    return time, form_of(height, each, layer.depth)


def _stage_time(whole: Tiles) -> float:
    """Decoding and the tensor cores overlap only in part. A narrow tile loads twice the activations."""
    rows, is_wide = whole.tile.rows, whole.tile.columns == 128
    if whole.is_arranged:
        decoding = max(0.5 + 0.0068 * rows, 0.85 / whole.programs)
    else:
        decoding = max(0.6 + (0.0069 if is_wide else 0.0078) * rows, 0.92)
    return whole.programs * max(decoding, rows * (0.0099 if is_wide else 0.0118))


def _in_tiles(layer: Layer, rows: int, whole: Tiles) -> Iterator[tuple[float, Tiles]]:
    """With whole tiles, and with each split of a last wave that would leave half of the programs idle."""
    tile, programs = whole.tile, layer.multiprocessors * whole.programs
    row_tiles, stages = cdiv(rows, tile.rows), cdiv(layer.depth, tile.depth)
    tiles, stage_time = row_tiles * cdiv(layer.columns, tile.columns), _stage_time(whole)
    if tiles > _MOST_WAVES_OF_SHORT_TILES * programs and tile.rows < 192 and tile.rows < rows:
        return
    start = (6.4 if tile.columns == 128 else 5.9) + min(layer.read_time / 3, 1)
    if whole.is_arranged:
        start += 1.5 + 4 * rows * layer.depth / _BYTES_IN_A_MICROSECOND

    def time_of(jobs: int, stages: int) -> float:
        return cdiv(jobs, programs) * (stages * stage_time + 0.5 + 0.0065 * tile.rows)

    yield start + max(layer.read_time, time_of(tiles, stages)), whole
    rest = tiles % programs
    if tile.columns == 128 and rest:
        for each in {cdiv(stages, splits) for splits in range(2, min(programs // rest, stages, _MOST_SPLITS) + 1)}:
            splits = cdiv(stages, each)
            products = max(layer.read_time, time_of(tiles - rest, stages) + time_of(rest * splits, each))
            adding = 1.9 + 0.26e-6 * rest * splits * rows / row_tiles * 512
            yield start + products + adding, whole._replace(splits=splits, whole_tiles=tiles - rest)


def _estimates(layer: Layer, rows: int) -> dict[Choice, float]:
    wholes = [Tiles(tile, True, 2) for tile in SHORT_TILES if rows <= tile.rows]
    wholes += [Tiles(tile, True, 1) for tile in TILES if layer.must_arrange or tile.rows <= 160]
    wholes += [Tiles(tile, False, 1) for tile in TILES if not layer.must_arrange]
    times: dict[Choice, float] = {choice: time for whole in wholes for time, choice in _in_tiles(layer, rows, whole)}
    if layer.is_direct and rows <= 64:
        time, choice = _few_rows(layer, rows)
        times[choice] = time
    return times


def _binary(choice: Choice) -> Binary:
    return (choice.tile, choice.is_arranged) if isinstance(choice, Tiles) else None


def _kept_binaries(tables: dict[int, dict[Choice, float]]) -> set[Binary]:
    """Those that are best for some rows, less whichever are missed least, until few enough are left."""
    ranked = {
        rows: [(times[each], _binary(each)) for each in sorted(times, key=times.__getitem__)]
        for rows, times in tables.items()
    }
    kept = dict.fromkeys(order[0][1] for order in ranked.values())
    while len(losses := {binary: 0.0 for binary in kept if binary is not None}) > _MOST_BINARIES:
        for rows, order in ranked.items():
            (time, used), *others = (entry for entry in order if entry[1] in kept)
            if used is not None:
                left, least = next((time for time, binary in others if binary != used), math.inf), order[0][0]
                # Batches are most often a power of two. Squares make one large loss outweigh many small ones.
                losses[used] += ((left / least - 1) ** 2 - (time / least - 1) ** 2) * (
                    16 if rows & rows - 1 == 0 else 1
                )
        del kept[min(losses, key=losses.__getitem__)]
    return set(kept)


@functools.lru_cache(1024)
def _choices_up_to(layer: Layer, most: int) -> list[tuple[int, Choice]]:
    """Each choice with the most rows that it takes, from the last down."""
    edges = _FIRST_EDGES if most == _FIRST_EDGES[0] else range(most, most // 2, -max(16, most // 128))
    tables = {rows: _estimates(layer, rows) for rows in edges}
    kept = _kept_binaries(tables)
    choices: list[tuple[int, Choice]] = []
    for rows, times in tables.items():
        best = min((choice for choice in times if _binary(choice) in kept), key=times.__getitem__)
        least_gain = _LEAST_GAIN if isinstance(best, Tiles) else 1
        if not choices or times.get(choices[-1][1], math.inf) > least_gain * times[best]:
            choices.append((rows, best))
    return choices


def pays_to_exchange(columns: int, rows: int, multiprocessors: int) -> bool:
    """Whether to decode the weights beforehand and the activations in the loop, where both are NVFP4.

    That takes the usual tile with no splits, so there must be many waves, and little padding.
    """
    tiles = cdiv(columns, USUAL_TILE.rows)
    if tiles * USUAL_TILE.rows > _LEAST_GAIN * columns:
        return False
    return rows > max(2 * columns, _LEAST_EXCHANGED_WAVES * multiprocessors * USUAL_TILE.columns // tiles)


def choose(layer: Layer, rows: int) -> Choice:
    """`rows` is only compared with constants, so that one plan serves all the rows that make the same choice."""
    if rows > _MOST_ESTIMATED_ROWS:
        return Tiles(USUAL_TILE, layer.must_arrange, 1)
    most = _FIRST_EDGES[0]
    while rows > most:
        most *= 2
    return next(choice for edge, choice in reversed(_choices_up_to(layer, most)) if rows <= edge)
