"""Exact top-k, which reads a row once for each digit of the k-th key, and once more to list the winners."""

from typing import Any

import triton
import triton.language as tl

from ..._runtime import address
from ..keys import key_of
from ..rows import Pages, Results, Rows, locate, translate

_DIGIT_BITS = tl.constexpr(8)
_DIGITS = tl.constexpr(256)


@triton.jit
def _load_keys(scores: tl.tensor, stride: tl.tensor, position: tl.tensor, length: tl.tensor) -> tl.tensor:
    """Unsigned, so that their digits sort too."""
    loaded = tl.load(scores + position.to(tl.int64) * stride, position < length, 0.0)
    return key_of(loaded.to(tl.float32).to(tl.int32, bitcast=True)).to(tl.uint32, bitcast=True) ^ 0x80000000


@triton.jit
def _find_border(scores: tl.tensor, stride: tl.tensor, length: tl.tensor, k: tl.tensor, BLOCK: tl.constexpr) -> Any:
    """The leading digits of the k-th key and their mask; how many keys share them, and how many of those are wanted."""
    border, known = tl.zeros((), tl.uint32), tl.zeros((), tl.uint32)
    shift, digits = tl.full((), 32, tl.uint32), tl.arange(0, _DIGITS)
    tied, wanted = length, tl.minimum(k, length)
    while (tied > wanted) & (shift > 0):
        shift -= _DIGIT_BITS
        counts = tl.zeros((_DIGITS,), tl.int32)
        for first in range(0, length, BLOCK):
            position = first + tl.arange(0, BLOCK)
            key = _load_keys(scores, stride, position, length)
            is_tied = (position < length) & (key & known == border)
            counts += tl.histogram((key >> shift & _DIGITS - 1).to(tl.int32), _DIGITS, is_tied)
        reaching = tied - tl.cumsum(counts, 0) + counts
        digit = tl.max(tl.where(reaching >= wanted, digits, 0))
        wanted -= tl.sum(tl.where(digits > digit, counts, 0))
        tied = tl.sum(tl.where(digits == digit, counts, 0))
        border |= digit.to(tl.uint32) << shift
        known |= tl.full((), _DIGITS - 1, tl.uint32) << shift
    return border, known, tied, wanted


@triton.jit
def _write(
    results: Results, row: tl.tensor, place: tl.tensor, result: tl.tensor, position: tl.tensor, mask: tl.tensor
) -> None:
    tl.store(address(results.out, (row, place)), result, mask)
    if results.positions is not None:
        tl.store(address(results.positions, (row, place)), position, mask)


@triton.jit
def select_by_digits(rows: Rows, pages: Pages, results: Results, COUNTING: tl.constexpr, BLOCK: tl.constexpr) -> None:
    row, stride = tl.program_id(0), rows.scores.strides[1]
    scores, length, origin = locate(rows, pages, row, COUNTING)
    border, known, tied, wanted = _find_border(scores, stride, length, results.k, BLOCK)

    skipped = tl.where(results.prefers_high != 0, tied - wanted, 0)
    above_before, tied_before = 0, 0
    for first in range(0, length, BLOCK):
        position = first + tl.arange(0, BLOCK)
        leading = _load_keys(scores, stride, position, length) & known
        is_above, is_tied = (position < length) & (leading > border), (position < length) & (leading == border)
        # One scan counts both kinds.
        marks = is_above.to(tl.int32) | is_tied.to(tl.int32) << 16
        before, total = tl.cumsum(marks, 0) - marks, tl.sum(marks)
        turn = tied_before + (before >> 16) - skipped
        is_chosen = is_above | is_tied & (turn >= 0) & (turn < wanted)
        place = above_before + (before & 0xFFFF) + tl.minimum(tl.maximum(turn, 0), wanted)
        _write(results, row, place, translate(position, is_chosen, pages, origin), position, is_chosen)
        above_before += total & 0xFFFF
        tied_before += total >> 16

    for first in range(length, results.k, BLOCK):
        place = first + tl.arange(0, BLOCK)
        _write(results, row, place, -1, -1, place < results.k)
