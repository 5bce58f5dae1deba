"""Tile sizes, as pure functions of shapes."""

from typing import NamedTuple

from .._runtime import cdiv, next_power_of_2


class Tile(NamedTuple):
    rows: int
    channels: int
    warps: int
    registers: int | None = None  # a limit, to fit more programs on a multiprocessor

    @property
    def span(self) -> int:
        """The channels of one thread, when a row is spread over all of them."""
        return max(self.channels // (32 * self.warps), 1)

    def programs(self, rows: int, channels: int) -> int:
        return cdiv(rows, self.rows) * cdiv(channels, self.channels)


def prefill_tile(tokens: int, sequences: int, channels: int, item_size: int) -> Tile:
    """A tile with a boundary takes its tokens in pairs, one after another, which only a long call can hide."""
    elements, is_odd = tokens * channels, channels * item_size % 4 != 0
    if tokens >= 32 * sequences and elements >= 1 << 21 and is_odd:
        return Tile(8, 256, 4)  # its rows are loaded an element at a time
    if tokens >= 32 * sequences and elements >= 1 << 24:
        return Tile(8, 512, 4)
    if tokens >= 16 * sequences and elements >= 3 << 20:
        return Tile(4, 512, 4)
    return Tile(2, 2048 // item_size, 4) if channels > 512 else Tile(2, 256, 4)


def skewed_tile(tokens: int, sequences: int, channels: int) -> Tile | None:
    """Starts of sequences and ends of rows cost it more work but less waiting, so a large call must have few."""
    elements = tokens * channels
    if tokens < 32 * sequences or channels <= 1024 or elements < 1 << 21:
        return None
    has_few = tokens >= 128 * sequences and channels > 4096
    return Tile(8, 512, 4, registers=72) if has_few or elements < 3 << 22 else None


def decode_tile(channels: int) -> Tile:
    """Two wide rows share a load of the taps. The batch has no say, so that it never causes a compilation."""
    return Tile(2, 512, 4) if channels > 512 else Tile(1, 256, 4)


def uniform_metadata_tile() -> Tile:
    return Tile(256, 1, 8)


def window_tile(kept: int) -> Tile:
    """One window of the cache, whole."""
    return Tile(next_power_of_2(kept), 512, 4)


def dense_tile(channels_last: bool) -> Tile:
    return Tile(32, 64, 4) if channels_last else Tile(128, 16, 4)


def step_tile(length: int) -> Tile:
    return Tile(1 if length == 1 else 8, 128, 4)
