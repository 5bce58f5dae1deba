"""Reading and writing one tile of keys in the two FP8 cache layouts.

V32 (576 channels): a 656-byte record holds 512 codes, four float32 scales and 64 bfloat16 RoPE values.
MODEL1 (512 channels): a 576-byte record holds 448 codes and 64 RoPE values; after a page's last record come
eight bytes per token, seven of them e8m0 scales.

Throughout, `pages` points at each token's block, `rows` is its row there, and `valid` masks it.
"""

import triton
import triton.language as tl
from torch import Tensor

from .fp8 import quantize_groups, widen_e4m3, widen_e8m0


def is_word_aligned(cache: Tensor) -> bool:
    """Whether scales and RoPE values may be accessed whole, rather than byte by byte."""
    return cache.data_ptr() % 4 == 0 and cache.stride(0) % 4 == 0


@triton.jit
def locate(
    cache: tl.tensor, block_stride: tl.tensor, page_size: tl.tensor, slots: tl.tensor, valid: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    slots = tl.where(valid, slots, 0)
    return cache + (slots // page_size).to(tl.int64) * block_stride, (slots % page_size).to(tl.int64)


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
    pages: tl.tensor, rows: tl.tensor, page_size: tl.tensor, valid: tl.tensor,
    HEAD_DIM: tl.constexpr, ALIGNED: tl.constexpr, NATIVE_FP8: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """bfloat16 channels 0-511, and the 64 RoPE channels, which in MODEL1 are the last of those. Zero where invalid."""
    channels = tl.arange(0, 512)[None, :]
    if HEAD_DIM == 576:
        records = pages + rows * 656
        codes = tl.load(records[:, None] + channels, valid[:, None], 0)
        scales = _load_words(records + 512, valid, 4, tl.float32, ALIGNED)
        rope = _load_words(records + 528, valid, 64, tl.bfloat16, ALIGNED)
        groups = widen_e4m3(tl.reshape(codes, (rows.shape[0], 4, 128)), NATIVE_FP8)
        groups = (groups * scales[:, :, None]).to(tl.bfloat16)
    else:
        records = pages + rows * 576
        group_ids = tl.arange(0, 8)[None, :]
        codes = tl.load(records[:, None] + channels, valid[:, None] & (channels < 448), 0)
        scale_starts = pages + page_size.to(tl.int64) * 576 + rows * 8
        scales = widen_e8m0(tl.load(scale_starts[:, None] + group_ids, valid[:, None], 0))
        rope = _load_words(records + 448, valid, 64, tl.bfloat16, ALIGNED)
        groups = widen_e4m3(tl.reshape(codes, (rows.shape[0], 8, 64)), NATIVE_FP8)
        groups = tl.where(group_ids[:, :, None] < 7, (groups * scales[:, :, None]).to(tl.bfloat16), rope[:, None, :])
    return tl.reshape(groups, (rows.shape[0], 512)), rope


@triton.jit
def store_keys(
    pages: tl.tensor, rows: tl.tensor, page_size: tl.tensor, valid: tl.tensor, keys: tl.tensor,
    HEAD_DIM: tl.constexpr, ALIGNED: tl.constexpr,
) -> None:  # fmt: skip
    """Quantise the bfloat16 keys that `keys` points at."""
    GROUPS: tl.constexpr = 4 if HEAD_DIM == 576 else 8
    channels = tl.arange(0, 512)[None, :]
    is_code = valid[:, None] & (channels < HEAD_DIM - 64)
    values = tl.load(keys[:, None] + channels, is_code, 0.0).to(tl.float32)
    codes, exponents = quantize_groups(tl.reshape(values, (rows.shape[0], GROUPS, 512 // GROUPS)))
    rope = tl.load(keys[:, None] + (HEAD_DIM - 64) + tl.arange(0, 64)[None, :], valid[:, None])
    if HEAD_DIM == 576:
        records = pages + rows * 656
        _store_words(records + 512, widen_e8m0(exponents), valid, ALIGNED)
        _store_words(records + 528, rope, valid, ALIGNED)
    else:
        records = pages + rows * 576
        group_ids = tl.arange(0, 8)[None, :]
        scale_starts = pages + page_size.to(tl.int64) * 576 + rows * 8
        scale_bytes = tl.where(group_ids < 7, exponents, 0).to(tl.uint8)
        tl.store(scale_starts[:, None] + group_ids, scale_bytes, valid[:, None])
        _store_words(records + 448, rope, valid, ALIGNED)
    tl.store(records[:, None] + channels, tl.reshape(codes, (rows.shape[0], 512)), is_code)
