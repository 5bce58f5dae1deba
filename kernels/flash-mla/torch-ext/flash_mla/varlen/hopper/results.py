"""Storing a band's results straight from its registers, since shared memory is busy with the next item."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ...sectors import sectors_layout
from .protocol import ROWS, Item


class Extent(NamedTuple):
    """Of results that are contiguous [parts, tokens, heads, channels]. With several parts they are float32."""

    parts: Any
    tokens: Any
    heads: Any


@gluon.jit
def rows_of(item: Item, first: tensor, PACK: constexpr, LAYOUT: constexpr) -> gl.tuple:
    """The token and the head of each row of a band, and whether it is real."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))
    positions, member = first + row // PACK, row % PACK
    return item.start + positions, item.head + member, (positions >= 0) & ((PACK == 1) | (member < item.members))


@gluon.jit
def _store(
    target: tensor, extent: Extent, item: Item, first: tensor, totals: gl.tuple, factor: tensor,
    DTYPE: constexpr, DIM: constexpr, PACK: constexpr,
) -> None:  # fmt: skip
    target = gl.multiple_of(target.to(gl.pointer_type(DTYPE)), 16)
    for i in gl.static_range(len(totals)):
        piece = (totals[i] * factor).to(DTYPE)
        if DTYPE != gl.float32:
            piece = gl.convert_layout(piece, sectors_layout(piece.shape[1]))
        tokens, heads, real = rows_of(item, first, PACK, constexpr(piece.type.layout))
        rows = (item.part * extent.tokens + tokens).to(gl.int64) * extent.heads + heads
        channels = i * totals[0].shape[1] + gl.arange(0, piece.shape[1], gl.SliceLayout(0, piece.type.layout))[None, :]
        gl.store(target + rows[:, None] * DIM + channels, piece, real[:, None] & (channels < DIM))


@gluon.jit
def store_band(
    target: tensor, extent: Extent, item: Item, first: tensor, totals: gl.tuple, factor: tensor,
    DTYPE: constexpr, DIM: constexpr, PACK: constexpr,
) -> None:  # fmt: skip
    """`target` points at bytes, so that one binary serves whole loops and their parts."""
    if extent.parts == 1:
        _store(target, extent, item, first, totals, factor, DTYPE, DIM, PACK)
    else:
        _store(target, extent, item, first, totals, factor, gl.float32, DIM, PACK)
