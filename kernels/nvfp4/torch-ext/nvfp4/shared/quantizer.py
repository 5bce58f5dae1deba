"""Rounding a matrix to NVFP4."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from .._runtime import INTERPRETED
from ..layouts import BLOCK
from .numbers import E2M1_EXCESS, round_to_e2m1, round_to_e4m3, widen_e4m3
from .scales import grid_of_tiles, scale_offsets, tile_of_program

_FLOAT32_MAX = tl.constexpr(torch.finfo(torch.float32).max)
# One warp needs no shared memory. The interpreter pays for each program, whatever its size.
_TILE_ROWS, _TILE_BLOCKS, _WARPS = (128, 32, 1) if INTERPRETED else (2, 32, 1)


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
def _pack(columns: tl.tuple, multiplier: tl.tensor) -> tl.tensor:
    """Eight columns' codes, as one word. Masking once for all eight keeps the kernel as fast as memory."""
    magnitudes, signs = tl.zeros(multiplier.shape, tl.uint32), tl.zeros(multiplier.shape, tl.uint32)
    for i in tl.static_range(7, -1, -1):
        magnitudes = magnitudes * 16 + round_to_e2m1(tl.abs(columns[i]) * multiplier)
        signs = signs << 4 | columns[i].to(tl.uint32, bitcast=True) >> 28
    EXCESS: tl.constexpr = E2M1_EXCESS * 0x11111111 % 2**32
    return (magnitudes - EXCESS) | signs & 0x88888888


@triton.jit(do_not_specialize=["rows", "padded_rows", "global_stride", "inverted"])
def quantize_tile(
    x: tl.tensor, row_stride: tl.tensor, global_scales: tl.tensor, global_stride: tl.tensor, inverted: tl.tensor,
    codes: tl.tensor, scales: tl.tensor, rows: tl.tensor, blocks: tl.tensor,
    padded_rows: tl.tensor, padded_blocks: tl.tensor, LAYOUT: tl.constexpr, ROWS: tl.constexpr, BLOCKS: tl.constexpr,
) -> None:  # fmt: skip
    """Padding loads as zero, and so gets the scale zero."""
    row, first = tile_of_program(padded_blocks, ROWS, BLOCKS)
    block = first + tl.arange(0, BLOCKS)
    real = (row < rows)[:, None] & (block < blocks)[None, :]
    # In two halves, so that one thread holds a whole block and no other repeats its division.
    starts = x + row[:, None] * row_stride + block[None, :] * 16
    low, high = _load_eight(starts, real), _load_eight(starts + 8, real)
    absmax = tl.abs(low[0])
    for i in tl.static_range(1, 16):
        absmax = tl.maximum(absmax, tl.abs((low + high)[i]), tl.PropagateNan.ALL)

    global_scale = tl.load(global_scales + (row * global_stride)[:, None], (row < rows)[:, None], 1.0)
    if inverted:
        global_scale = tl.div_rn(1.0, global_scale)
    # A matrix of zeros has the global scale 2688 / 0, and must not become NaN.
    wanted = absmax * tl.where(absmax == 0, 0.0, global_scale * (1 / 6))
    is_nan = wanted != wanted
    scale, byte = round_to_e4m3(tl.where(is_nan, 0.0, wanted))
    unit = scale * tl.div_rn(1.0, global_scale)
    multiplier = tl.where(
        unit > 0, tl.minimum(tl.div_rn(1.0, tl.where(unit > 0, unit, 1.0)), _FLOAT32_MAX), _FLOAT32_MAX
    )

    words = _pack(low, multiplier).to(tl.uint64) | _pack(high, multiplier).to(tl.uint64) << 32
    block_codes = codes.to(tl.pointer_type(tl.uint64)) + row[:, None] * blocks + block[None, :]
    tl.store(block_codes, tl.where(is_nan, 0, words), real)
    stored = (row < padded_rows)[:, None] & (block < padded_blocks)[None, :]
    tl.store(scales + scale_offsets(row, block, blocks, LAYOUT), tl.where(is_nan, 0x7F, byte).to(tl.uint8), stored)


def quantize(x: Tensor, global_scales: Tensor, inverted: bool, layout: int, codes: Tensor, scales: Tensor) -> None:
    global_stride = global_scales.stride(0) if len(global_scales) > 1 else 0
    with torch.cuda.device_of(x):
        quantize_tile[grid_of_tiles(scales.shape, _TILE_ROWS, _TILE_BLOCKS)](
            x, x.stride(0), global_scales, global_stride, int(inverted), codes, scales,
            x.shape[0], x.shape[1] // BLOCK, *scales.shape, layout, _TILE_ROWS, _TILE_BLOCKS,
            num_warps=_WARPS, enable_fp_fusion=True,
        )  # fmt: skip


@triton.jit
def scale_of_row(x: tl.tensor, row_stride: tl.tensor, depth: tl.tensor, factor: tl.tensor, out: tl.tensor) -> None:
    STEP: tl.constexpr = 2048
    row = tl.program_id(0).to(tl.int64)
    largest = tl.zeros([STEP], tl.int32)
    for first in range(0, depth, STEP):
        column = first + tl.arange(0, STEP)
        # Magnitudes order as their bits do, and NaN then wins the maximum.
        bits = _load(x + row * row_stride + column, column < depth).to(tl.int32, bitcast=True)
        largest = tl.maximum(largest, bits & 0x7FFFFFFF)
    tl.store(out + row, tl.max(largest).to(tl.float32, bitcast=True) * tl.load(factor))


def scale_rows(x: Tensor, factor: Tensor, out: Tensor) -> None:
    """Each row's largest magnitude, times `factor`."""
    with torch.cuda.device_of(x):
        scale_of_row[(x.shape[0],)](x, x.stride(0), x.shape[1], factor, out, enable_fp_fusion=True)
