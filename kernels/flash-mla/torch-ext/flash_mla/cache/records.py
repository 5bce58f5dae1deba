# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Reading and writing one tile of keys in a quantised cache, whose `formats.Format` is FORMAT.

Throughout, `pages` points at each token's block, `rows` is its row there, and `valid` masks it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, is_aligned, varying
from .fp4 import quantize_to_e2m1, widen_e2m1
from .fp8 import quantize_groups, saturate_to_e4m3, widen_e4m3, widen_e8m0


class Pages(NamedTuple):
    """A paged cache, as a kernel's argument."""

    data: Any
    block_stride: Any
    page_size: Any
    capacity: Any  # in tokens

    @classmethod
    def of(cls, cache: Operand) -> "Pages":
        blocks, page_size = cache.shape[:2]
        return cls(cache, cache.stride(0), varying(page_size), varying(blocks * page_size))


def is_word_aligned(cache: Operand) -> bool:
    """Whether scales and RoPE values may be accessed whole, rather than byte by byte."""
    return is_aligned(cache, 1, to=4)


@triton.jit
def locate(cache: Pages, slots: tl.tensor, valid: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    slots = tl.where(valid, slots, 0)
    pages = cache.data + (slots // cache.page_size).to(tl.int64) * cache.block_stride
    return pages, (slots % cache.page_size).to(tl.int64)


@triton.jit
def _scale_starts(pages: tl.tensor, rows: tl.tensor, page_size: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    if FORMAT.scales_apart:
        starts = pages + page_size.to(tl.int64) * FORMAT.record_bytes + rows * FORMAT.scale_bytes
    else:
        starts = pages + rows * FORMAT.record_bytes + FORMAT.scales_start
    return starts


@triton.jit
def _scale_bytes(starts: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Pointers [tokens, groups] to scales of one byte."""
    places = tl.arange(0, FORMAT.scale_bytes)[None, :]
    if FORMAT.scales_transposed:
        places = places % 4 * 8 + places // 4
    return starts[:, None] + places


@triton.jit
def _load_words(
    starts: tl.tensor, valid: tl.tensor, COUNT: tl.constexpr, DTYPE: tl.constexpr, ALIGNED: tl.constexpr
) -> tl.tensor:
    """[tokens, COUNT] little-endian float32 or bfloat16 values from each byte pointer; zero where invalid."""
    WIDTH: tl.constexpr = DTYPE.primitive_bitwidth // 8
    columns = tl.arange(0, COUNT)[None, :]
    if ALIGNED:
        words = tl.load(starts.to(tl.pointer_type(DTYPE))[:, None] + columns, valid[:, None], 0.0)
    else:
        bits = tl.zeros((starts.shape[0], COUNT), tl.uint32)
        for byte in tl.static_range(WIDTH):
            part = tl.load(starts[:, None] + columns * WIDTH + byte, valid[:, None], 0)
            bits |= part.to(tl.uint32) << (8 * byte)
        words = bits.to(tl.uint32 if WIDTH == 4 else tl.uint16).to(DTYPE, bitcast=True)
    return words


@triton.jit
def _store_words(starts: tl.tensor, words: tl.tensor, valid: tl.tensor, ALIGNED: tl.constexpr) -> None:
    WIDTH: tl.constexpr = words.dtype.primitive_bitwidth // 8
    columns = tl.arange(0, words.shape[1])[None, :]
    if ALIGNED:
        tl.store(starts.to(tl.pointer_type(words.dtype))[:, None] + columns, words, valid[:, None])
    else:
        bits = words.to(tl.uint32 if WIDTH == 4 else tl.uint16, bitcast=True)
        for byte in tl.static_range(WIDTH):
            tl.store(starts[:, None] + columns * WIDTH + byte, (bits >> (8 * byte)).to(tl.uint8), valid[:, None])


@triton.jit
def load_keys(
    pages: tl.tensor,
    rows: tl.tensor,
    page_size: tl.tensor,
    valid: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGNED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """bfloat16 channels 0-511, and the 64 channels that have no scale, which may be the last of those.

    Zero where invalid, or where the format has no such channels.
    """
    GROUPS: tl.constexpr = 512 // FORMAT.group
    columns, group_ids = tl.arange(0, 64 * FORMAT.code_bits)[None, :], tl.arange(0, GROUPS)[None, :]
    records = pages + rows * FORMAT.record_bytes
    is_code = valid[:, None] & (columns < FORMAT.codes) if FORMAT.codes < 512 else valid[:, None]
    codes = tl.load(records[:, None] + columns, is_code, 0)
    scale_starts = _scale_starts(pages, rows, page_size, FORMAT)
    if FORMAT.scale_type == "float32":
        scales = _load_words(scale_starts, valid, GROUPS, tl.float32, ALIGNED)
    else:
        scales = tl.load(_scale_bytes(scale_starts, FORMAT), valid[:, None], 0)
        scales = widen_e8m0(scales) if FORMAT.scale_type == "e8m0" else widen_e4m3(scales, NATIVE_FP8)
    if FORMAT.rope_bits == 16:
        rope = _load_words(records + FORMAT.rope_start, valid, 64, tl.bfloat16, ALIGNED)
    elif FORMAT.rope_bits == 8:
        rope = tl.load(records[:, None] + FORMAT.rope_start + tl.arange(0, 64)[None, :], valid[:, None], 0)
        rope = widen_e4m3(rope, NATIVE_FP8).to(tl.bfloat16)
    else:
        rope = tl.zeros((rows.shape[0], 64), tl.bfloat16)
    if FORMAT.code_bits == 4:
        groups = tl.reshape(widen_e2m1(codes), (rows.shape[0], GROUPS, FORMAT.group))
    else:
        groups = widen_e4m3(tl.reshape(codes, (rows.shape[0], GROUPS, FORMAT.group)), NATIVE_FP8)
    groups = (groups * scales[:, :, None]).to(tl.bfloat16)
    if FORMAT.codes < 512:
        groups = tl.where(group_ids[:, :, None] < FORMAT.codes // FORMAT.group, groups, rope[:, None, :])
    return tl.reshape(groups, (rows.shape[0], 512)), rope


@triton.jit
def store_keys(
    pages: tl.tensor,
    rows: tl.tensor,
    page_size: tl.tensor,
    valid: tl.tensor,
    keys: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGNED: tl.constexpr,
) -> None:
    """Quantise the bfloat16 keys that `keys` points at."""
    GROUPS: tl.constexpr = 512 // FORMAT.group
    channels = tl.arange(0, 512)[None, :]
    is_code = valid[:, None] & (channels < FORMAT.codes)
    values = tl.load(keys[:, None] + channels, is_code, 0.0).to(tl.float32)
    groups = tl.reshape(values, (rows.shape[0], GROUPS, FORMAT.group))
    codes, scales = quantize_to_e2m1(groups) if FORMAT.code_bits == 4 else quantize_groups(groups)
    if FORMAT.rope_bits > 0:
        rope = tl.load(keys[:, None] + FORMAT.codes + tl.arange(0, 64)[None, :], valid[:, None])
    records = pages + rows * FORMAT.record_bytes
    scale_starts = _scale_starts(pages, rows, page_size, FORMAT)
    if FORMAT.scale_type == "float32":
        _store_words(scale_starts, widen_e8m0(scales), valid, ALIGNED)
    else:
        scales = tl.where(tl.arange(0, GROUPS)[None, :] < FORMAT.codes // FORMAT.group, scales, 0).to(tl.uint8)
        tl.store(_scale_bytes(scale_starts, FORMAT), scales, valid[:, None])
    if FORMAT.rope_bits == 16:
        _store_words(records + FORMAT.rope_start, rope, valid, ALIGNED)
    elif FORMAT.rope_bits == 8:
        rope_bytes = records[:, None] + FORMAT.rope_start + tl.arange(0, 64)[None, :]
        tl.store(rope_bytes, saturate_to_e4m3(rope.to(tl.float32)), valid[:, None])
    if FORMAT.code_bits == 4:
        tl.store(records[:, None] + tl.arange(0, 256)[None, :], codes, valid[:, None])
    else:
        tl.store(records[:, None] + channels, tl.reshape(codes, (rows.shape[0], 512)), is_code)
