# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Reading and writing one tile of keys in an FP8 cache, whose `formats.Format` is FORMAT.

Throughout, `pages` points at each token's block, `rows` is its row there, and `valid` masks it.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, is_aligned, varying
from .fp8 import quantize_groups, widen_e4m3, widen_e8m0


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
def _scales_apart(pages: tl.tensor, rows: tl.tensor, page_size: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    return pages + page_size.to(tl.int64) * FORMAT.record_bytes + rows * FORMAT.scale_bytes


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
    """bfloat16 channels 0-511, and the 64 RoPE channels, which may be the last of those. Zero where invalid."""
    GROUPS: tl.constexpr = 512 // FORMAT.group
    channels, group_ids = tl.arange(0, 512)[None, :], tl.arange(0, GROUPS)[None, :]
    records = pages + rows * FORMAT.record_bytes
    is_code = valid[:, None] & (channels < FORMAT.codes) if FORMAT.codes < 512 else valid[:, None]
    codes = tl.load(records[:, None] + channels, is_code, 0)
    if FORMAT.scales_apart:
        scale_starts = _scales_apart(pages, rows, page_size, FORMAT)
        scales = widen_e8m0(tl.load(scale_starts[:, None] + group_ids, valid[:, None], 0))
    else:
        scales = _load_words(records + FORMAT.codes, valid, GROUPS, tl.float32, ALIGNED)
    rope = _load_words(records + FORMAT.rope_start, valid, 64, tl.bfloat16, ALIGNED)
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
    codes, exponents = quantize_groups(tl.reshape(values, (rows.shape[0], GROUPS, FORMAT.group)))
    rope = tl.load(keys[:, None] + FORMAT.codes + tl.arange(0, 64)[None, :], valid[:, None])
    records = pages + rows * FORMAT.record_bytes
    if FORMAT.scales_apart:
        group_ids = tl.arange(0, GROUPS)[None, :]
        scale_starts = _scales_apart(pages, rows, page_size, FORMAT)
        scale_bytes = tl.where(group_ids < FORMAT.codes // FORMAT.group, exponents, 0).to(tl.uint8)
        tl.store(scale_starts[:, None] + group_ids, scale_bytes, valid[:, None])
    else:
        _store_words(records + FORMAT.codes, widen_e8m0(exponents), valid, ALIGNED)
    _store_words(records + FORMAT.rope_start, rope, valid, ALIGNED)
    tl.store(records[:, None] + channels, tl.reshape(codes, (rows.shape[0], 512)), is_code)
