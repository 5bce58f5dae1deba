"""Tiles of any number of channels, as tuples of *pieces* whose widths are powers of two."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import Operand, Strided, address, next_power_of_2

# Triton gives each warp whole rows of chained products only if none has more columns than rows.
PIECE = tl.constexpr(64)


class Channels(NamedTuple):
    dim: int
    pieces: int
    tail: int  # the last one's width

    @property
    def width(self) -> int:
        return (self.pieces - 1) * PIECE.value + self.tail


class Rows(NamedTuple):
    """Row i is at position `first + offsets[i]`. Kept apart, only a scalar moves from step to step."""

    heads: Any  # one for all, or one for each
    start: Any  # the sequence's first token
    first: Any
    offsets: Any


def cut_channels(dim: int) -> Channels:
    """A dot needs at least 16."""
    whole, rest = divmod(dim - 1, PIECE.value)
    return Channels(dim, whole + 1, max(next_power_of_2(rest + 1), 16))


@triton.constexpr_function
def width_of(channels: Channels, piece: int) -> int:
    _, pieces, tail = channels
    return PIECE.value if piece < pieces - 1 else tail


def by_head(x: Operand) -> Strided:
    """[tokens, heads, channels], as the functions below take it: heads first, since most tiles have only one."""
    return Strided.of_rows(x.transpose(0, 1))


@triton.jit
def contiguous(data: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> Strided:
    """`by_head` of a contiguous tensor."""
    return Strided(data, (DIM, heads * DIM))


@triton.jit
def load_tile(x: Strided, rows: Rows, CHANNELS: tl.constexpr) -> tl.tuple:
    """Negative positions read as zeros."""
    starts, real = starts_of(x, rows), are_real(rows)[:, None]
    pieces = ()
    for i in tl.static_range(tl.constexpr(CHANNELS.pieces)):
        channels = i * PIECE + tl.arange(0, width_of(CHANNELS, i))[None, :]
        pieces += (tl.load(starts + channels, real & (channels < CHANNELS.dim), 0.0),)  # type: ignore[assignment]
    return pieces


@triton.jit
def store_tile(x: Strided, rows: Rows, pieces: tl.tuple, factor: tl.tensor, DIM: tl.constexpr) -> None:
    starts, real = starts_of(x, rows), are_real(rows)[:, None]
    for i in tl.static_range(len(pieces)):
        channels = i * PIECE + tl.arange(0, pieces[i].shape[1])[None, :]
        tl.store(starts + channels, (pieces[i] * factor).to(x.data.dtype.element_ty), real & (channels < DIM))


@triton.jit
def starts_of(x: Strided, rows: Rows) -> tl.tensor:
    return (address(x, (rows.heads, rows.start + rows.first)) + rows.offsets.to(tl.int64) * x.strides[1])[:, None]


@triton.jit
def are_real(rows: Rows) -> tl.tensor:
    return rows.offsets >= -rows.first


@triton.jit
def zero_tile(ROWS: tl.constexpr, CHANNELS: tl.constexpr) -> tl.tuple:
    pieces = ()
    for i in tl.static_range(tl.constexpr(CHANNELS.pieces)):
        pieces += (tl.zeros((ROWS, width_of(CHANNELS, i)), tl.float32),)  # type: ignore[assignment]
    return pieces


@triton.jit
def dot_rows(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """The dot product of each row of `left` with each row of `right`."""
    products = tl.dot(left[0], tl.trans(right[0]))
    for i in tl.static_range(1, len(left)):
        products = tl.dot(left[i], tl.trans(right[i]), products)
    return products


@triton.jit
def add_weighted(totals: tl.tuple, weights: tl.tensor, rows: tl.tuple) -> tl.tuple:
    updated = ()
    for i in tl.static_range(len(rows)):
        updated += (tl.dot(weights.to(rows[i].dtype), rows[i], totals[i]),)  # type: ignore[assignment]
    return updated
