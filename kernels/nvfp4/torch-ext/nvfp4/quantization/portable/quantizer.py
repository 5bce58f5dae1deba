"""Rounding a matrix to NVFP4."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from ..._runtime import INTERPRETED, Strided, address
from ..factors import Factors, load_factors
from ..numbers import E2M1_EXCESS, round_to_e2m1, round_to_e4m3, widen_e2m1, widen_e4m3
from ..scales import scale_offsets, tile_of_program

_FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
# The interpreter pays for each program, whatever its size.
TILE_ROWS, TILE_BLOCKS = tl.constexpr(128 if INTERPRETED else 2), tl.constexpr(32)


class Extent(NamedTuple):
    rows: Any
    blocks: Any


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor) -> tl.tensor:
    values = tl.load(pointers, mask, 0)
    if values.dtype == tl.uint8:
        values = widen_e4m3(values)
    return values.to(tl.float32)


@triton.jit
def _load_eight(starts: tl.tensor, mask: tl.tensor) -> tl.tuple:
    """A tensor for each of eight adjacent columns. One thread holds them all."""
    values = _load(starts[:, :, None] + tl.arange(0, 8), mask[:, :, None])
    even, odd = values.reshape(starts.shape[0], starts.shape[1], 2, 2, 2).split()
    columns = ()
    for high in tl.static_range(2):
        for middle in tl.static_range(2):
            columns += (even.split()[middle].split()[high], odd.split()[middle].split()[high])
    return columns


@triton.jit
def _times(columns: tl.tuple, factor: tl.tensor) -> tl.tuple:
    products = ()
    for i in tl.static_range(8):
        products += (columns[i] * factor,)
    return products


@triton.jit
def _pack(columns: tl.tuple, multiplier: tl.tensor) -> tl.tensor:
    """Eight columns' codes, as one word. Masking once for all eight keeps the kernel as fast as memory."""
    magnitudes, signs = tl.zeros(multiplier.shape, tl.uint32), tl.zeros(multiplier.shape, tl.uint32)
    for i in tl.static_range(7, -1, -1):
        magnitudes = magnitudes * 16 + round_to_e2m1(tl.abs(columns[i]) * multiplier)
        signs = signs << 4 | columns[i].to(tl.uint32, bitcast=True) >> 28
    EXCESS: tl.constexpr = E2M1_EXCESS * 0x11111111 % 2**32
    return (magnitudes - EXCESS) | signs & 0x88888888


@triton.jit
def _block_scale(absmax: tl.tensor, global_scale: tl.tensor, TOP: tl.constexpr) -> tl.tuple:
    """The scale that maps `absmax` to TOP: its byte, what a code of 1 then stands for, its reciprocal, and if NaN."""
    # A matrix of zeros has the global scale 2688 / 0, and must not become NaN.
    wanted = absmax * tl.where(absmax == 0, 0.0, global_scale * (1 / TOP))
    is_nan = wanted != wanted
    scale, byte = round_to_e4m3(tl.where(is_nan, 0.0, wanted))
    unit = scale * tl.div_rn(1.0, global_scale)
    multiplier = tl.where(
        unit > 0, tl.minimum(tl.div_rn(1.0, tl.where(unit > 0, unit, 1.0)), _FLOAT32_MAX), _FLOAT32_MAX
    )
    return byte, unit, multiplier, is_nan


@triton.jit
def _error(columns: tl.tuple, unit: tl.tensor, multiplier: tl.tensor, MEASURE: tl.constexpr) -> tl.tensor:
    total = tl.zeros(multiplier.shape, tl.float32)
    for i in tl.static_range(16):
        magnitude = tl.abs(columns[i])
        miss = widen_e2m1(round_to_e2m1(magnitude * multiplier)).to(tl.float32) * unit - magnitude
        total += miss * miss if MEASURE == "MSE" else tl.abs(miss)
    return total


@triton.jit(do_not_specialize=["inverted"])
def quantize_tile(
    x: Strided,
    global_scales: Factors,
    inverted: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    size: Extent,
    padded: Extent,
    LAYOUT: tl.constexpr,
    RESCALES: tl.constexpr,
    MEASURE: tl.constexpr,
) -> None:
    """Padding loads as zero, and so gets the scale zero."""
    row, first = tile_of_program(padded.blocks, TILE_ROWS, TILE_BLOCKS)
    block = first + tl.arange(0, TILE_BLOCKS)
    real = (row < size.rows)[:, None] & (block < size.blocks)[None, :]
    # In two halves, so that one thread holds a whole block and no other repeats its division.
    starts = address(x, (row[:, None],)) + block[None, :] * 16
    low, high = _load_eight(starts, real), _load_eight(starts + 8, real)
    absmax = tl.abs(low[0])
    for i in tl.static_range(1, 16):
        absmax = tl.maximum(absmax, tl.abs((low + high)[i]), tl.PropagateNan.ALL)

    global_scale = load_factors(global_scales, row[:, None], size.rows, 1.0)
    if inverted:
        global_scale = tl.div_rn(1.0, global_scale)
    if RESCALES:
        factor = tl.div_rn(6.0, global_scale)
        low, high, absmax = _times(low, factor), _times(high, factor), absmax * factor
    byte, unit, multiplier, is_nan = _block_scale(absmax, global_scale, 6)
    if MEASURE != "":
        byte_of_4, unit_of_4, multiplier_of_4, _ = _block_scale(absmax, global_scale, 4)
        is_4 = _error(low + high, unit_of_4, multiplier_of_4, MEASURE) < _error(low + high, unit, multiplier, MEASURE)
        byte, multiplier = tl.where(is_4, byte_of_4, byte), tl.where(is_4, multiplier_of_4, multiplier)

    words = _pack(low, multiplier).to(tl.uint64) | _pack(high, multiplier).to(tl.uint64) << 32
    block_codes = codes.to(tl.pointer_type(tl.uint64)) + row[:, None] * size.blocks + block[None, :]
    tl.store(block_codes, tl.where(is_nan, 0, words), real)
    stored = (row < padded.rows)[:, None] & (block < padded.blocks)[None, :]
    block_scales = scales + scale_offsets(row[:, None], block[None, :], size.blocks, LAYOUT)
    tl.store(block_scales, tl.where(is_nan, 0x7F, byte).to(tl.uint8), stored)


@triton.jit
def scale_of_row(
    x: Strided, depth: tl.tensor, factor: Factors, out_scale: Factors, global_scales: tl.tensor, reciprocals: tl.tensor
) -> None:
    """Its three divisions are those of FlashInfer's exact mode. One product would differ in the last bit."""
    STEP: tl.constexpr = 2048
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros([STEP], tl.int32)
    for first in range(0, depth, STEP):
        column = first + tl.arange(0, STEP)
        # Magnitudes order as their bits do, and NaN then wins the maximum.
        bits = _load(address(x, (row,)) + column, column < depth).to(tl.int32, bitcast=True)
        largest = tl.maximum(largest, bits & 0x7FFFFFFF)
    absmax = tl.max(largest).to(tl.float32, bitcast=True)
    global_scale = tl.div_rn(tl.div_rn(1.0, load_factors(factor, 0, 1, 0.0)), absmax)
    tl.store(global_scales + row, global_scale)
    tl.store(reciprocals + row, tl.div_rn(1.0, global_scale) * load_factors(out_scale, 0, 1, 1.0))
