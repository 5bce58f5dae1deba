"""Quantising keys into a cache, and dequantising a whole cache."""

import triton
import triton.language as tl
from torch import Tensor

from .._runtime import Device
from .records import is_word_aligned, load_keys, locate, store_keys
from .tiles import converts_fp8, rows_per_program


def write_cache(cache: Tensor, k: Tensor, slots: Tensor | None, device: Device) -> None:
    """Quantise k [outer, inner, 1, d] into `slots`, or without them into the cache's slots in order."""
    outer, inner, _, head_dim = k.shape
    blocks, page_size = cache.shape[:2]
    tile = rows_per_program(4, device)
    if outer > 0:
        _write_cache[(triton.cdiv(outer * inner, tile),)](
            cache, cache.stride(0), page_size, blocks * page_size,
            k, k.stride(0), k.stride(1), inner, outer * inner, slots,
            HEAD_DIM=head_dim, ALIGNED=is_word_aligned(cache), BLOCK_TOKENS=tile, enable_fp_fusion=True,
        )  # fmt: skip


def read_cache(cache: Tensor, k: Tensor, device: Device) -> None:
    """Dequantise every slot into the contiguous k."""
    blocks, page_size, _, head_dim = k.shape
    tile = rows_per_program(4, device)
    if blocks > 0:
        _read_cache[(triton.cdiv(blocks * page_size, tile),)](
            cache, cache.stride(0), page_size, blocks * page_size, k,
            HEAD_DIM=head_dim, ALIGNED=is_word_aligned(cache), NATIVE_FP8=converts_fp8(device), BLOCK_TOKENS=tile,
            enable_fp_fusion=True,
        )  # fmt: skip


@triton.jit(do_not_specialize=["page_size", "capacity", "inner", "token_count", "slot_list"])
def _write_cache(
    cache: tl.tensor, block_stride: tl.tensor, page_size: tl.tensor, capacity: tl.tensor,
    k: tl.tensor, outer_stride: tl.tensor, inner_stride: tl.tensor, inner: tl.tensor,
    token_count: tl.tensor, slot_list: tl.tensor | None,
    HEAD_DIM: tl.constexpr, ALIGNED: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    slots = tokens if slot_list is None else tl.load(slot_list + tokens, tokens < token_count, -1)
    valid = (slots >= 0) & (slots < capacity)
    pages, rows = locate(cache, block_stride, page_size, slots, valid)
    keys = k + tokens // inner * outer_stride + tokens % inner * inner_stride
    store_keys(pages, rows, page_size, valid, keys, HEAD_DIM, ALIGNED)


@triton.jit(do_not_specialize=["page_size", "capacity"])
def _read_cache(
    cache: tl.tensor, block_stride: tl.tensor, page_size: tl.tensor, capacity: tl.tensor, k: tl.tensor,
    HEAD_DIM: tl.constexpr, ALIGNED: tl.constexpr, NATIVE_FP8: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
) -> None:  # fmt: skip
    slots = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    valid = slots < capacity
    pages, rows = locate(cache, block_stride, page_size, slots, valid)
    values, rope = load_keys(pages, rows, page_size, valid, HEAD_DIM, ALIGNED, NATIVE_FP8)
    keys = k + slots[:, None] * HEAD_DIM
    tl.store(keys + tl.arange(0, 512)[None, :], values, valid[:, None])
    if HEAD_DIM == 576:
        tl.store(keys + 512 + tl.arange(0, 64)[None, :], rope, valid[:, None])
