"""What each kernel is compiled for: the largest steps and the most stages that registers and shared memory allow."""

from typing import NamedTuple

from ..._runtime import Device, cdiv, next_power_of_2
from ..shapes import Shape
from .protocol import ROWS

# Of a multiprocessor's 227 KB, the rest holds barriers and notes.
_TILE_BYTES = 225 * 1024 + 512
_STATISTICS_WIDTH = 4  # a query's two take the room of so many channels
_MOST_STAGES = 4
# Items of one step, with so many keys, are so quick that a small call's programs may take this many in turn.
ONE_STEP, MOST_TURNS = 128, 3


class Variant(NamedTuple):
    key_dim: int
    value_dim: int
    step: int  # the rows of the other side that a product takes
    pack: int = 1  # so many neighbouring rows are query heads at one position, which share their keys
    readers: int = 2  # warpgroups, with ROWS rows each
    residents: int = 1  # programs on a multiprocessor
    registers: int = 232  # of a reader's threads
    other_registers: int = 40  # of the finder's and the loader's, which count as a warpgroup
    of_keys: bool = False  # whether the own side is the keys
    wants_keys: bool = True  # which of their gradients
    wants_values: bool = True
    fewest_steps: int = 0  # of an item. Attention takes one, whose keys may all be hidden
    short: int = 0  # if not 0, sequences up to this size are left to `short`
    own_depth: int = 1  # how many items' own tiles are in shared memory at once
    stages: tuple[int, ...] = ()  # of each ring of steps

    @property
    def span(self) -> int:
        """The positions in an item's tile."""
        return self.readers * ROWS.value // self.pack

    @property
    def mean_registers(self) -> int:
        return (self.readers * self.registers + self.other_registers) // (self.readers + 1)


def piece_widths(dim: int) -> tuple[int, ...]:
    """One or two powers of two. Narrow products are slow, so only over 64 channels is a second worth its padding."""
    whole = max(next_power_of_2(dim), 32)
    tail = max(next_power_of_2(dim - whole // 2), 16)
    return (whole // 2, tail) if dim > 64 and tail < whole // 2 else (whole,)


def for_attention(shape: Shape, device: Device) -> Variant:
    keys, values = _widths(shape.key_dim, shape.value_dim)
    has_room = values <= 192 and 3 * keys + 2 * values <= _TILE_BYTES // 256
    variant = Variant(shape.key_dim, shape.value_dim, 128, _choose_pack(shape), fewest_steps=1)
    variant = variant._replace(short=_short_size(shape, 16, device))
    if not has_room or _has_short_loops(shape):
        variant = variant._replace(step=64)
    # Starting and ending an item is mostly waiting, so where items are short and many, two programs take turns.
    if max(keys, values) <= 128 and shape.keys <= 1024 and count_tiles(shape, variant) >= 5 * device.multiprocessors:
        if max(keys, values) <= 64:
            variant = variant._replace(step=64, residents=2, registers=104, other_registers=32)
        elif variant.step == 64 and shape.queries * variant.pack <= ROWS.value:
            variant = variant._replace(readers=1, residents=2, registers=216)
    elif residents := _residents_of_lone_readers(shape, variant._replace(readers=1), device):
        variant = variant._replace(readers=1, residents=residents, registers=216)
    return _with_stages(variant, keys, keys, values)


def _residents_of_lone_readers(shape: Shape, variant: Variant, device: Device) -> int:
    """A reader is quicker with a multiprocessor to itself, which a small call can afford. Otherwise 0."""
    if shape.value_dim > 128:  # ptxas fits each product in the program's mean registers, of which there are then 128
        return 0
    # Two readers do more in all, and long loops can be cut into parts for them.
    if shape.keys > 1024 and shape.queries * variant.pack > ROWS.value:
        return 0
    tiles = count_tiles(shape, variant)
    if tiles <= device.multiprocessors * (MOST_TURNS if shape.keys <= ONE_STEP else 1):
        return 1
    # A triangle's short loops soon leave its long ones alone.
    is_narrow = max(shape.key_dim, shape.value_dim) <= 64
    return 2 if is_narrow and shape.is_triangle and tiles <= 2 * device.multiprocessors else 0


def for_query_gradient(shape: Shape, device: Device) -> Variant:
    keys, values = _widths(shape.key_dim, shape.value_dim)
    step = 128 if max(keys, values) <= 128 and not _has_short_loops(shape) else 64
    variant = Variant(shape.key_dim, shape.value_dim, step, _choose_pack(shape), short=_short_size(shape, 32, device))
    return _with_stages(variant, keys + values, keys, values)


def for_key_gradients(shape: Shape, short: int) -> list[Variant]:
    """Two passes, if a warpgroup's registers cannot hold the gradients of both its keys and its values."""
    keys, values = _widths(shape.key_dim, shape.value_dim)
    passes = []
    for wants_keys, wants_values in [(True, True)] if keys + values <= 320 else [(True, False), (False, True)]:
        own, totals = keys + wants_keys * values, wants_keys * keys + wants_values * values
        step = 64 if totals <= 256 and own + keys + values <= _TILE_BYTES // 256 else 32
        variant = Variant(
            shape.key_dim,
            shape.value_dim,
            step,
            of_keys=True,
            wants_keys=wants_keys,
            wants_values=wants_values,
            short=short,
        )
        if totals >= 256:
            variant = variant._replace(registers=240, other_registers=24)
        passes.append(_with_stages(variant, own, keys + values + _STATISTICS_WIDTH))
    return passes


def count_units(shape: Shape, variant: Variant) -> int:
    """The heads of the own side, or its packs of heads."""
    return shape.kv_heads * (1 if variant.of_keys else cdiv(shape.group, variant.pack))


def count_tiles(shape: Shape, variant: Variant) -> int:
    own = shape.keys if variant.of_keys else shape.queries
    return shape.batch * cdiv(own, variant.span) * count_units(shape, variant)


def _choose_pack(shape: Shape) -> int:
    """A KV head's query heads share a tile where sequences are too short to fill their own."""
    queries, group = shape.queries, shape.group
    if group == 1 or queries >= 8 * ROWS.value:
        return 1
    pack, rows = min(next_power_of_2(group), ROWS.value), 2 * ROWS.value
    return pack if cdiv(queries * pack, rows) * cdiv(group, pack) < cdiv(queries, rows) * group else 1


def _short_size(shape: Shape, longest: int, device: Device) -> int:
    """Where a KV head's mean rows are at most `longest`, and sequences are enough to pay for a launch. Otherwise 0."""
    if shape.keys > longest or shape.queries * shape.group > longest:
        return 0
    # Triton reads other rows an element at a time.
    if shape.batch * shape.kv_heads < 2 * device.multiprocessors or shape.key_dim % 16 or shape.value_dim % 16:
        return 0
    return 16 if shape.keys <= 16 and shape.queries <= 16 else 32


def _has_short_loops(shape: Shape) -> bool:
    """Whether so much of a step of 128 keys would be hidden that steps of 64 are faster."""
    return shape.keys <= 64 or (shape.keys <= 768 and shape.is_triangle)


def _widths(*dims: int) -> list[int]:
    return [sum(piece_widths(dim)) for dim in dims]


def _with_stages(variant: Variant, own_width: int, *ring_widths: int) -> Variant:
    """A second own tile comes after two stages of each ring, and before more. The first ring is served first."""
    own, sizes = 2 * variant.readers * ROWS.value * own_width, [2 * variant.step * width for width in ring_widths]
    room = _TILE_BYTES // variant.residents - 1024 * (variant.residents - 1)
    own_depth = 2 if 2 * (own + sum(sizes)) <= room else 1
    room, stages = room - own_depth * own, [0] * len(sizes)
    for _ in range(_MOST_STAGES):
        for ring, size in enumerate(sizes):
            if size <= room:
                stages[ring] += 1
                room -= size
    return variant._replace(own_depth=own_depth, stages=tuple(stages))
