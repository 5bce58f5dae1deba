"""Exact top-k, by deciding one bit of the threshold at a time.

A score's *key* is its bits in an order that sorts as unsigned integers do, with NaN at zero and both
zeros alike. Equal keys rank by column, so no two entries tie and the count is always k.
"""

from typing import Any

import triton
import triton.language as tl

from .strided import Strided, nth_row


@triton.jit
def _bits_of(scores: tl.tensor) -> tl.tensor:
    if scores.dtype.primitive_bitwidth == 16:
        return scores.to(tl.uint16, bitcast=True).to(tl.uint32)
    else:
        return scores.to(tl.uint32, bitcast=True)


@triton.jit
def _count_bits(word: tl.tensor) -> tl.tensor:
    """LLVM turns exactly this sequence into one instruction, which Triton has no portable name for."""
    word -= word >> 1 & 0x55555555
    word = (word & 0x33333333) + (word >> 2 & 0x33333333)
    return ((word + (word >> 4) & 0x0F0F0F0F) * 0x01010101 >> 24).to(tl.int32)


@triton.jit
def _transpose(words: tl.tuple, STEP: tl.constexpr) -> Any:
    """Swap blocks of STEP bits between words STEP apart, and so on down to single bits."""
    LOW: tl.constexpr = 0xFFFFFFFF // (2**STEP + 1)
    HIGH: tl.constexpr = 0xFFFFFFFF - LOW
    swapped = ()
    for i in tl.static_range(len(words)):
        if i & STEP:
            swapped += (words[i - STEP] >> STEP & LOW | words[i] & HIGH,)
        else:
            swapped += (words[i] & LOW | words[i + STEP] << STEP & HIGH,)
    if STEP > 1:
        return _transpose(swapped, STEP // 2)
    else:
        return swapped


@triton.jit
def _halves(x: tl.tensor) -> Any:
    """Of the last axis, which lies within each thread."""
    return tl.split(x.reshape(x.shape[0], x.shape[1], 2, x.shape[2] // 2).permute(0, 1, 3, 2))


@triton.jit
def _unbind(x: tl.tensor) -> Any:
    if x.shape[2] == 1:
        return (x.reshape(x.shape[0], x.shape[1]),)
    else:
        first, second = _halves(x)
        return _unbind(first) + _unbind(second)


@triton.jit
def _load_planes(start: tl.tensor, lane: tl.tensor, columns: tl.tensor) -> Any:
    """Bit j of plane b is bit b of the score in column `j * lanes + lane`."""
    BITS: tl.constexpr = start.dtype.element_ty.primitive_bitwidth
    column = tl.arange(0, 32)[:, None, None] * lane.shape[1] + lane[None, :, :]
    # If they looked aligned, threads would load runs of columns and then have to trade them.
    pointers = tl.multiple_of(start[None, :, :] + column, [1, 1, 1])
    words = _bits_of(tl.load(pointers, column < columns, 0.0)).permute(1, 2, 0)
    if BITS == 16:
        low, high = _halves(words)
        words = low | high << 16
    return _transpose(_unbind(words), BITS // 2)


@triton.jit
def _narrow(state: tl.tuple, ahead: tl.tensor) -> Any:
    """The open entries in `ahead` outrank the others: either they hold the threshold, or they are all kept."""
    kept, undecided, wanted = state
    leaders = undecided & ahead
    count = tl.sum(_count_bits(leaders), 1, keep_dims=True)
    enough = count >= wanted
    return (
        tl.where(enough, kept, kept | leaders),
        tl.where(enough, leaders, undecided ^ leaders),
        tl.where(enough, wanted, wanted - count),
    )


@triton.jit
def _emit(result: tl.tensor, column: tl.tensor, keep: tl.tensor, inside: tl.tensor, listed: tl.tensor) -> tl.tensor:
    """Write part of a mask or, if `result` is int32, append to a list of `listed` columns. Returns its new length."""
    if result.dtype.element_ty == tl.int32:
        tl.store(result + listed + tl.cumsum(keep, 1) - 1, column, inside & (keep != 0))
        listed += tl.sum(keep, 1, keep_dims=True)
    else:
        tl.store(result + column, keep, inside)
    return listed


@triton.jit(do_not_specialize=["total", "heads", "rows", "columns", "topk", "width"])
def select_in_registers(
    scores: Strided, result: tl.tensor, total: tl.tensor, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor,
    topk: tl.tensor, width: tl.tensor, ROWS: tl.constexpr, LANE_BITS: tl.constexpr,
) -> None:  # fmt: skip
    """Each lane holds 32 scores of a row as bit planes, so one instruction compares them all."""
    LANES: tl.constexpr = 2**LANE_BITS
    BITS: tl.constexpr = scores.data.dtype.element_ty.primitive_bitwidth
    MANTISSA: tl.constexpr = scores.data.dtype.element_ty.fp_mantissa_width
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    planes = _load_planes(nth_row(scores, tl.minimum(row, total - 1), heads, rows), lane, columns)

    none = tl.zeros([ROWS, LANES], tl.uint32)
    every = none + 0xFFFFFFFF
    fraction, some_exponent, top_exponent = none, none, every
    for bit in tl.static_range(BITS - 1):
        if bit < MANTISSA:
            fraction |= planes[bit]
        else:
            some_exponent |= planes[bit]
            top_exponent &= planes[bit]
    number = top_exponent & fraction ^ every
    negative = planes[BITS - 1] & (fraction | some_exponent)

    held = (columns - lane + LANES - 1) // LANES
    present = tl.where(held > 0, every >> (32 - tl.maximum(held, 1)).to(tl.uint32), none)
    state = _narrow((none, present, tl.zeros([ROWS, 1], tl.int32) + topk), (negative ^ every) & number)
    for bit in tl.static_range(BITS - 2, -1, -1):
        state = _narrow(state, (planes[bit] ^ negative) & number)
    for bit in tl.static_range(4, -1, -1):
        state = _narrow(state, none + 0xFFFFFFFF // (2**2**bit + 1))
    for bit in tl.static_range(LANE_BITS - 1, -1, -1):
        state = _narrow(state, tl.where(lane >> bit & 1 == 0, every, none))
    kept, last, wanted = state
    kept |= tl.where(wanted > 0, last, none)

    result += row.to(tl.int64) * width
    listed = tl.zeros([ROWS, 1], tl.int32)
    for first in range(0, columns, LANES):
        listed = _emit(result, first + lane, (kept & 1).to(tl.int32), (row < total) & (first + lane < columns), listed)
        kept >>= 1


@triton.jit
def _load_keys(start: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Columns past the end get NaN's key and, coming last, lose every tie."""
    DTYPE: tl.constexpr = start.dtype.element_ty
    MIDDLE: tl.constexpr = 2 ** (DTYPE.primitive_bitwidth - 1)
    bits = _bits_of(tl.load(start + column, column < columns, 0.0))
    magnitude = bits & MIDDLE - 1
    key = tl.where(bits == magnitude, magnitude + MIDDLE, (magnitude ^ MIDDLE - 1) + 1)
    return tl.where((column < columns) & (magnitude <= MIDDLE - 2**DTYPE.fp_mantissa_width), key, 0)


@triton.jit(do_not_specialize=["heads", "rows", "columns", "topk", "width"])
def select_by_passes(
    scores: Strided, result: tl.tensor, heads: tl.tensor, rows: tl.tensor, columns: tl.tensor, topk: tl.tensor,
    width: tl.tensor, LANES: tl.constexpr,
) -> None:  # fmt: skip
    """For a row too long for registers, which is read again for each bit."""
    BITS: tl.constexpr = scores.data.dtype.element_ty.primitive_bitwidth
    start, lane = nth_row(scores, tl.program_id(0), heads, rows), tl.arange(0, LANES)[None, :]
    threshold, bit, above = tl.zeros((), tl.uint32), tl.full((), 2 ** (BITS - 1), tl.uint32), tl.zeros((), tl.int32)
    for _ in range(BITS):
        reaching = tl.zeros([1, LANES], tl.int32)
        for first in range(0, columns, LANES):
            reaching += (_load_keys(start, first + lane, columns) >= threshold | bit).to(tl.int32)
        count = tl.sum(reaching)
        # The last trial that fails is one more than the final threshold.
        threshold, above = tl.where(count >= topk, threshold | bit, threshold), tl.where(count >= topk, above, count)
        bit >>= 1

    result += tl.program_id(0).to(tl.int64) * width
    listed, open_ties = tl.zeros([1, 1], tl.int32), topk - above
    for first in range(0, columns, LANES):
        key = _load_keys(start, first + lane, columns)
        tied = (key == threshold).to(tl.int32)
        keep = tl.where(key > threshold, 1, tl.where(tl.cumsum(tied, 1) <= open_ties, tied, 0))
        listed = _emit(result, first + lane, keep, first + lane < columns, listed)
        open_ties -= tl.sum(tied)
