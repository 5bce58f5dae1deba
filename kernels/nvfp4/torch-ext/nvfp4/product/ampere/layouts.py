"""Which of a tile's values each thread holds.

Warps are numbered by `across` (columns) first, then by `parts` (steps of the depth). Each has all of the rows, so that
no weight is decoded twice.
"""

from collections.abc import Callable

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr

COLUMNS = constexpr(128)  # of a tile, as of a tile of scales


@gluon.constexpr_function
def copied(pieces: int, warps: int) -> gl.BlockedLayout:
    """[row, piece], where a thread copies a piece at once."""
    return gl.BlockedLayout([1, 1], [32 // pieces, pieces], [warps, 1], [1, 0])


@gluon.constexpr_function
def _doublings(first: int, end: int) -> list[int]:
    return [first << bit for bit in range((end // first).bit_length() - 1)]


@gluon.constexpr_function
def _of_weights(
    place: Callable[..., list[int]], shape: list[int], parts: int, across: int
) -> gl.DistributedLinearLayout:
    """`place` says how far a part, a column, a thread or a word moves in the tensor."""
    words = [place(word=1)] if any(place(word=1)) else []
    registers = words + [place(column=column) for column in (8, *_doublings(16 * across, COLUMNS.value))]
    lanes = [place(thread=1), place(thread=2)] + [place(column=column) for column in (1, 2, 4)]
    warps = [place(column=column) for column in _doublings(16, 16 * across)]
    warps += [place(part=part) for part in _doublings(1, parts)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], shape)


@gluon.constexpr_function
def words(parts: int, across: int) -> gl.DistributedLinearLayout:
    def place(part: int = 0, column: int = 0, thread: int = 0, word: int = 0) -> list[int]:
        return [part, column, thread, word]

    return _of_weights(place, [parts, COLUMNS.value, 4, 2], parts, across)


@gluon.constexpr_function
def codes(parts: int, across: int) -> gl.DistributedLinearLayout:
    """The same words, in a stage's shape."""

    def place(part: int = 0, column: int = 0, thread: int = 0, word: int = 0) -> list[int]:
        return [column, 8 * part + 2 * thread + word]

    return _of_weights(place, [COLUMNS.value, 8 * parts], parts, across)


@gluon.constexpr_function
def scales(parts: int, across: int) -> gl.DistributedLinearLayout:
    """Their scales, in a tile of 128x4 for each step. The four threads read the same word."""

    def place(part: int = 0, column: int = 0, thread: int = 0, word: int = 0) -> list[int]:
        return [part, column % 32 * 4 + column // 32]

    return _of_weights(place, [parts, COLUMNS.value], parts, across)


@gluon.constexpr_function
def activations(parts: int, across: int, rows: int) -> gl.DistributedLinearLayout:
    registers = [[0, k] for k in (1, 2, 4, 8)] + [[row, 0] for row in _doublings(8, rows)]
    lanes = [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]]
    warps = [[0, 0] for _ in _doublings(1, across)] + [[0, k] for k in _doublings(64, 64 * parts)]
    return gl.DistributedLinearLayout(registers, lanes, warps, [], [rows, 64 * parts])


@gluon.constexpr_function
def stored(parts: int, bits: int, warps: int) -> gl.BlockedLayout:
    """[part, column, row], where a thread has every part of 16 bytes of a row."""
    return gl.BlockedLayout([parts, 128 // bits, 1], [1, bits, 32 // bits], [1, 1, warps], [1, 2, 0])
