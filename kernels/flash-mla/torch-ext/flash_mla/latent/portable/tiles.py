"""Launch choices, as pure functions of shapes and the device."""

from typing import NamedTuple

from ..._runtime import Device

# Below this many keys, a split spends more on writing and merging its partial result than it saves.
MIN_KEYS_PER_SPLIT = 128


class Tiles(NamedTuple):
    heads: int
    keys: int
    warps: int
    stages: int


def choose_tiles(heads: int, quantized: bool, device: Device) -> Tiles:
    # Only Hopper holds 64 heads: smaller GPUs lack the shared memory, and on sm_100 the 64 x 512
    # accumulator would leave no tensor memory for the scores.
    if device.arch == "sm_90" and heads > 32:
        # Widening FP8 passes the keys through registers, which the accumulator already half fills.
        return Tiles(heads=64, keys=32 if quantized else 64, warps=8, stages=2)
    if device.backend == "hip":
        # Four waves leave each the most registers, and the queries live there.
        return Tiles(heads=32 if heads > 16 else 16, keys=16, warps=4, stages=1)
    keys = 32 if device.shared_memory >= 160 * 1024 else 16
    if heads > 16:
        return Tiles(heads=32, keys=keys, warps=8, stages=2)
    return Tiles(heads=16, keys=keys, warps=4, stages=2)


def choose_splits(tile_count: int, keys: int, device: Device) -> int:
    """How many programs share one tile's keys. Splits only fill idle multiprocessors, which bounds their scratch."""
    return max(1, min(device.multiprocessors // tile_count, keys // MIN_KEYS_PER_SPLIT))


def choose_spare_parts(request_rows: int, longest: int, device: Device) -> int:
    """How many more parts than requests dense decode may make: 128 rows' worth for each multiprocessor."""
    return 128 * device.multiprocessors // request_rows if longest > MIN_KEYS_PER_SPLIT else 0
