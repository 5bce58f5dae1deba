"""What each kernel is compiled for: the largest steps and the most stages that registers and shared memory allow."""

from typing import NamedTuple

from ..._runtime import next_power_of_2
from .protocol import ROWS

# Of a program's 227 KB, the rest holds barriers, notes and statistics.
_TILE_BYTES = 224 * 1024
_MOST_STAGES = 4


class Variant(NamedTuple):
    key_dim: int
    value_dim: int
    step: int  # the rows of the other side that a product takes
    readers: int = 2  # warpgroups, with ROWS rows each
    registers: int = 232  # of a reader's threads; the loader has the rest
    pack: int = 1  # so many neighbouring rows are query heads at one position, which share their keys
    of_keys: bool = False  # whether the own side is the keys
    wants_keys: bool = True  # which of their gradients
    wants_values: bool = True
    fewest_steps: int = 0  # of an item. Attention takes one, whose keys may all be hidden
    own_depth: int = 1  # how many items' own tiles are in shared memory at once
    stages: tuple[int, ...] = ()  # of each ring of steps

    @property
    def span(self) -> int:
        """The positions in an item's tile."""
        return self.readers * ROWS.value // self.pack


def piece_widths(dim: int) -> tuple[int, ...]:
    """One or two powers of two. Narrow products are slow, so only over 64 channels is a second worth its padding."""
    whole = max(next_power_of_2(dim), 32)
    tail = max(next_power_of_2(dim - whole // 2), 16)
    return (whole // 2, tail) if dim > 64 and tail < whole // 2 else (whole,)


def for_attention(key_dim: int, value_dim: int, pack: int, is_short: bool) -> Variant:
    keys, values = _widths(key_dim, value_dim)
    has_room = values <= 192 and 3 * keys + 2 * values <= _TILE_BYTES // 256
    step = 128 if has_room and not is_short else 64
    return _with_stages(Variant(key_dim, value_dim, step, pack=pack, fewest_steps=1), keys, keys, values)


def for_query_gradient(key_dim: int, value_dim: int, pack: int, is_short: bool) -> Variant:
    keys, values = _widths(key_dim, value_dim)
    step = 128 if max(keys, values) <= 128 and not is_short else 64
    return _with_stages(Variant(key_dim, value_dim, step, pack=pack), keys + values, keys, values)


def for_key_gradients(key_dim: int, value_dim: int) -> list[Variant]:
    """Two passes, if a warpgroup's registers cannot hold the gradients of both its keys and its values."""
    keys, values = _widths(key_dim, value_dim)
    passes = []
    for wants_keys, wants_values in [(True, True)] if keys + values <= 320 else [(True, False), (False, True)]:
        own, totals = keys + wants_keys * values, wants_keys * keys + wants_values * values
        step = 64 if totals <= 256 and own + keys + values <= _TILE_BYTES // 256 else 32
        variant = Variant(key_dim, value_dim, step, registers=240 if totals >= 256 else 232, of_keys=True)
        passes.append(
            _with_stages(variant._replace(wants_keys=wants_keys, wants_values=wants_values), own, keys + values)
        )
    return passes


def _widths(*dims: int) -> list[int]:
    return [sum(piece_widths(dim)) for dim in dims]


def _with_stages(variant: Variant, own_width: int, *ring_widths: int) -> Variant:
    """A second own tile comes after two stages of each ring, and before more. The first ring is served first."""
    own, sizes = 2 * variant.readers * ROWS.value * own_width, [2 * variant.step * width for width in ring_widths]
    own_depth = 2 if 2 * (own + sum(sizes)) <= _TILE_BYTES else 1
    room, stages = _TILE_BYTES - own_depth * own, [0] * len(sizes)
    for _ in range(_MOST_STAGES):
        for ring, size in enumerate(sizes):
            if size <= room:
                stages[ring] += 1
                room -= size
    return variant._replace(own_depth=own_depth, stages=tuple(stages))
