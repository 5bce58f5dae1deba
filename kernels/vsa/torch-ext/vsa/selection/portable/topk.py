"""Exact top-k, by deciding one bit of the threshold at a time.

A score's *key* is its bits in an order that sorts as unsigned integers do, with NaN at zero and both
zeros alike. Equal keys rank by column, so no two entries tie and the count is always k.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided
from ...rows import nth_row


class Shape(NamedTuple):
    total: Any  # rows, counted through all heads and batches
    heads: Any
    rows: Any
    columns: Any
    width: Any  # of a row of the result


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
def _transpose(words: tl.tuple, one: tl.tensor, STEP: tl.constexpr) -> Any:
    """Swap blocks of STEP bits between words STEP apart, and so on down to single bits.

    The compiler must not know that `one` is 1: two constant masks take two instructions, but a mask and its
    complement take one.
    """
    low = one * (0xFFFFFFFF // (2**STEP + 1))
    high = low ^ 0xFFFFFFFF
    swapped = ()
    for i in tl.static_range(len(words)):
        if i & STEP:
            swapped += (words[i - STEP] >> STEP & low | words[i] & high,)
        else:
            swapped += (words[i] & low | words[i + STEP] << STEP & high,)
    if STEP > 1:
        return _transpose(swapped, one, STEP // 2)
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
def _load_planes(start: tl.tensor, columns: tl.tensor, LANES: tl.constexpr, RUN: tl.constexpr) -> Any:
    """The lanes take RUN columns each, in turns. Bit j of plane b is bit b of a lane's j-th score.

    Columns past the end are NaN and, coming last, lose every tie.
    """
    ROWS: tl.constexpr = start.shape[0]
    BITS: tl.constexpr = start.dtype.element_ty.primitive_bitwidth
    column = tl.arange(0, 32 // RUN)[:, None, None] * (LANES * RUN) + tl.arange(0, LANES * RUN)[None, None, :]
    pointers = start.to(tl.pointer_type(tl.int16 if BITS == 16 else tl.int32))[None, :, :] + column
    # If they looked better aligned, threads would load longer runs and then have to trade them.
    pointers = tl.multiple_of(pointers, [1, 1, RUN * BITS // 8])
    inside = column < columns // RUN * RUN  # shows the compiler that a run is one load
    words = _bits_of(tl.load(pointers, inside, -1))
    words = words.reshape(32 // RUN, ROWS, LANES, RUN).permute(1, 2, 0, 3).reshape(ROWS, LANES, 32)
    if BITS == 16:
        low, high = _halves(words)
        words = low | high << 16
    return _transpose(_unbind(words), tl.minimum(columns, 1).to(tl.uint32), BITS // 2)


@triton.jit
def _narrow(bounds: tl.tuple, ahead: tl.tensor, topk: tl.tensor) -> Any:
    """The top k include all of `sure` and lie within `possible`. Between the two, `ahead` outranks the rest."""
    sure, possible = bounds
    trial = sure | possible & ahead
    enough = tl.sum(_count_bits(trial), 1, keep_dims=True) >= topk
    return tl.where(enough, sure, trial), tl.where(enough, trial, possible)


@triton.jit
def _break_ties(bounds: tl.tuple, topk: tl.tensor, HIGH: tl.constexpr, LOW: tl.constexpr) -> Any:
    """By bits HIGH - 1 to LOW of a score's number in its lane."""
    for bit in tl.static_range(HIGH - 1, LOW - 1, -1):
        bounds = _narrow(bounds, tl.full((), 0xFFFFFFFF // (2**2**bit + 1), tl.uint32), topk)
    return bounds


@triton.jit
def _emit(
    result: tl.tensor, column: tl.tensor, keep: tl.tensor, inside: tl.tensor, listed: tl.tensor, RUN: tl.constexpr
) -> tl.tensor:
    """Write part of a mask or, if `result` is int32, append to a list of `listed` columns. Returns its new length.

    `keep` has a bit for each of the RUN columns from `column` on.
    """
    if result.dtype.element_ty == tl.int32:
        count = keep if RUN == 1 else _count_bits(keep.to(tl.uint32))
        place = listed + tl.cumsum(count, 1) - count
        for i in tl.static_range(RUN):
            tl.store(result + place, column + i, inside & (keep >> i & 1 != 0))
            place += keep >> i & 1
        listed += tl.sum(count, 1, keep_dims=True)
    elif RUN == 4:
        # The product has bit i at the bottom of byte i.
        tl.store((result + column).to(tl.pointer_type(tl.int32)), keep * 0x204081 & 0x01010101, inside)
    else:
        tl.store(result + column, keep, inside)
    return listed


@triton.jit(do_not_specialize=["shape", "topk"])
def select_in_registers(
    scores: Strided,
    result: tl.tensor,
    shape: Shape,
    topk: tl.tensor,
    ROWS: tl.constexpr,
    LANE_BITS: tl.constexpr,
    RUN_BITS: tl.constexpr,
) -> None:
    """Each lane holds 32 scores of a row as bit planes, so one instruction compares them all.

    A run is one or four columns, to which the rows must be aligned at both ends.
    """
    LANES: tl.constexpr = 2**LANE_BITS
    RUN: tl.constexpr = 2**RUN_BITS
    BITS: tl.constexpr = scores.data.dtype.element_ty.primitive_bitwidth
    MANTISSA: tl.constexpr = scores.data.dtype.element_ty.fp_mantissa_width
    total, heads, rows, columns, width = shape
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    lane = tl.arange(0, LANES)[None, :]
    planes = _load_planes(nth_row(scores, tl.minimum(row, total - 1), heads, rows), columns, LANES, RUN)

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

    bounds = _narrow((none, tl.where(topk > 0, every, none)), (negative ^ every) & number, topk)
    for bit in tl.static_range(BITS - 2, -1, -1):
        bounds = _narrow(bounds, (planes[bit] ^ negative) & number, topk)
    # From its top bit down, a column is its run's number in its lane, the lane, and its place in the run.
    bounds = _break_ties(bounds, topk, 5, RUN_BITS)
    for bit in tl.static_range(LANE_BITS - 1, -1, -1):
        bounds = _narrow(bounds, tl.where(lane >> bit & 1 == 0, every, none), topk)
    _, kept = _break_ties(bounds, topk, RUN_BITS, 0)

    result += row.to(tl.int64) * width
    listed = tl.zeros([ROWS, 1], tl.int32)
    if RUN == 1 and result.dtype.element_ty != tl.int32:
        # A loop would cost more than the stores of single bytes in it.
        left = tl.where(row < total, columns, 0) - lane
        for turn in tl.static_range(32):
            tl.store(result + lane + turn * LANES, kept >> turn & 1, turn * LANES < left)
    else:
        for first in range(0, columns, LANES * RUN):
            column, keep = first + lane * RUN, (kept & 2**RUN - 1).to(tl.int32)
            listed = _emit(result, column, keep, (row < total) & (column < columns), listed, RUN)
            kept >>= RUN


@triton.jit
def _load_keys(start: tl.tensor, column: tl.tensor, columns: tl.tensor) -> tl.tensor:
    """Columns past the end get NaN's key and, coming last, lose every tie."""
    DTYPE: tl.constexpr = start.dtype.element_ty
    MIDDLE: tl.constexpr = 2 ** (DTYPE.primitive_bitwidth - 1)
    bits = _bits_of(tl.load(start + column, column < columns, 0.0))
    magnitude = bits & MIDDLE - 1
    key = tl.where(bits == magnitude, magnitude + MIDDLE, (magnitude ^ MIDDLE - 1) + 1)
    return tl.where((column < columns) & (magnitude <= MIDDLE - 2**DTYPE.fp_mantissa_width), key, 0)


@triton.jit(do_not_specialize=["shape", "topk"])
def select_by_passes(scores: Strided, result: tl.tensor, shape: Shape, topk: tl.tensor, LANES: tl.constexpr) -> None:
    """For a row too long for registers, which is read again for each bit."""
    BITS: tl.constexpr = scores.data.dtype.element_ty.primitive_bitwidth
    _, heads, rows, columns, width = shape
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
        listed = _emit(result, first + lane, keep, first + lane < columns, listed, 1)
        open_ties -= tl.sum(tied)
