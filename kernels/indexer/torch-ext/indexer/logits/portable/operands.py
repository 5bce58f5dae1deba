"""Queries and keys as the tensor cores take them. Without FP8 products, codes widen exactly to float16."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..widening import PRODUCT_FACTOR, WIDEN_FOUR

AS_STORED, BY_PTX, BY_BITS = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)


class Keys(NamedTuple):
    data: Any
    page_stride: Any  # in units of `Tile.unit` elements, which tells the compiler how pages are aligned
    row_stride: Any
    scales: Strided
    table: Strided
    pages: Any
    page_size: Any


@triton.jit
def factor(stored: tl.tensor, WIDENING: tl.constexpr) -> tl.tensor:
    if WIDENING == BY_PTX:
        # Were it pure, Triton would move it into the product's layout, where several warps would each repeat it.
        return tl.inline_asm_elementwise(WIDEN_FOUR, "=r,=r,r", [stored], tl.float16, False, 4)
    elif WIDENING == BY_BITS:
        magnitude = stored.to(tl.uint16) & 0x7F
        half = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7) | ((stored.to(tl.uint16) & 0x80) << 8)
        return half.to(tl.uint16).to(tl.float16, bitcast=True)
    else:
        return stored


@triton.jit
def relu(dots: tl.tensor) -> tl.tensor:
    return tl.maximum(dots, 0.0, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def locate(
    keys: Keys, request: tl.tensor, first_key: tl.tensor, end: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """Of each key in a tile: its page, its row, and whether it may be read."""
    step = tl.arange(0, TILE.keys)
    key = first_key + step
    if not FORM.has_table:
        page, row, exists = request, key, key < end
    elif FORM.page_size > 0 and FORM.page_size % TILE.keys == 0:
        page = tl.load(address(keys.table, (request, first_key // FORM.page_size)))
        row, exists = first_key % FORM.page_size + step, (key < end) & (page >= 0) & (page < keys.pages)
    else:
        page_size = FORM.page_size if FORM.page_size > 0 else keys.page_size
        page = tl.load(address(keys.table, (request, key // page_size)), key < end, -1)
        row, exists = key % page_size, (page >= 0) & (page < keys.pages)
    return page, row, exists


@triton.jit
def load_keys(keys: Keys, place: tl.tuple, FORM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """[keys, channels]."""
    page, row, exists = place
    first = keys.data + page.to(tl.int64) * keys.page_stride * TILE.unit + row.to(tl.int64) * keys.row_stride
    stored = tl.load(first[:, None] + tl.arange(0, FORM.channels)[None, :], exists[:, None], 0.0)
    return factor(stored, TILE.widening)


@triton.jit
def scaled(sums: tl.tensor, keys: Keys, place: tl.tuple, FORM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The logits, from their sums over the heads [keys, queries]."""
    page, row, exists = place
    if TILE.widening != AS_STORED:
        sums *= PRODUCT_FACTOR
    if FORM.is_fp8:
        sums *= tl.load(address(keys.scales, (page, row)), exists, 0.0)[:, None]
    return sums
