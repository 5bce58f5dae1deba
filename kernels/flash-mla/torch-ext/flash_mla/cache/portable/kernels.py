"""Quantising keys into a cache, and dequantising a whole cache."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..records import Pages, load_keys, locate, store_keys


@triton.jit
def write_cache(
    cache: Pages,
    k: Strided,
    inner: tl.tensor,
    token_count: tl.tensor,
    slot_list: tl.tensor | None,
    FORMAT: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    slots = tokens if slot_list is None else tl.load(slot_list + tokens, tokens < token_count, -1)
    valid = (slots >= 0) & (slots < cache.capacity)
    pages, rows = locate(cache, slots, valid)
    store_keys(pages, rows, cache.page_size, valid, address(k, (tokens // inner, tokens % inner)), FORMAT, ALIGNED)


@triton.jit
def read_cache(
    cache: Pages,
    k: tl.tensor,
    FORMAT: tl.constexpr,
    ALIGNED: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
) -> None:
    slots = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    valid = slots < cache.capacity
    pages, rows = locate(cache, slots, valid)
    values, rope = load_keys(pages, rows, cache.page_size, valid, FORMAT, ALIGNED, NATIVE_FP8)
    keys = k + slots[:, None] * FORMAT.head_dim
    tl.store(keys + tl.arange(0, 512)[None, :], values, valid[:, None])
    if FORMAT.head_dim > 512:
        tl.store(keys + 512 + tl.arange(0, 64)[None, :], rope, valid[:, None])
