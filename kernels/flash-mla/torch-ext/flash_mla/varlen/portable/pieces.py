"""Tiles of any number of channels, as tuples of one or two *pieces* whose widths are powers of two."""

from typing import NamedTuple

import triton
import triton.language as tl

from ..._runtime import Operand, Strided, address, next_power_of_2


class Channels(NamedTuple):
    dim: int
    lead: int  # the pieces' widths
    tail: int  # 0 unless it saves padding


def cut_channels(dim: int) -> Channels:
    """A dot needs at least 16."""
    whole = max(next_power_of_2(dim), 16)
    tail = max(next_power_of_2(dim - whole // 2), 16)
    return Channels(dim, whole // 2, tail) if tail < whole // 2 else Channels(dim, whole, 0)


def by_head(x: Operand) -> Strided:
    """[tokens, heads, channels], as the functions below take it: heads first, since a tile has only one."""
    return Strided.of_rows(x.transpose(0, 1))


@triton.jit
def contiguous(data: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> Strided:
    """`by_head` of a contiguous tensor."""
    return Strided(data, (DIM, heads * DIM))


@triton.jit
def _starts(x: Strided, head: tl.tensor, start: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return address(x, (head, (start + positions)[:, None]))


@triton.jit
def load_tile(x: Strided, head: tl.tensor, start: tl.tensor, positions: tl.tensor, CHANNELS: tl.constexpr) -> tl.tuple:
    """Negative positions read as zeros."""
    starts, real = _starts(x, head, start, positions), positions[:, None] >= 0
    channels = tl.arange(0, CHANNELS.lead)[None, :]
    pieces = (tl.load(starts + channels, real & (channels < CHANNELS.dim), 0.0),)
    if CHANNELS.tail > 0:
        channels = CHANNELS.lead + tl.arange(0, CHANNELS.tail)[None, :]
        pieces += (tl.load(starts + channels, real & (channels < CHANNELS.dim), 0.0),)
    return pieces


@triton.jit
def store_tile(
    x: Strided,
    head: tl.tensor,
    start: tl.tensor,
    positions: tl.tensor,
    pieces: tl.tuple,
    factor: tl.tensor,
    DIM: tl.constexpr,
) -> None:
    starts, real = _starts(x, head, start, positions), positions[:, None] >= 0
    for i in tl.static_range(len(pieces)):
        channels = i * pieces[0].shape[1] + tl.arange(0, pieces[i].shape[1])[None, :]
        tl.store(starts + channels, (pieces[i] * factor).to(x.data.dtype.element_ty), real & (channels < DIM))


@triton.jit
def zero_tile(ROWS: tl.constexpr, LEAD: tl.constexpr, TAIL: tl.constexpr) -> tl.tuple:
    pieces = (tl.zeros((ROWS, LEAD), tl.float32),)
    if TAIL > 0:
        pieces += (tl.zeros((ROWS, TAIL), tl.float32),)
    return pieces


@triton.jit
def dot_rows(left: tl.tuple, right: tl.tuple) -> tl.tensor:
    """The dot product of each row of `left` with each row of `right`."""
    products = tl.dot(left[0], tl.trans(right[0]))
    if len(left) == 2:
        products = tl.dot(left[1], tl.trans(right[1]), products)
    return products


@triton.jit
def add_weighted(totals: tl.tuple, weights: tl.tensor, rows: tl.tuple) -> tl.tuple:
    updated = ()
    for i in tl.static_range(len(rows)):
        updated += (tl.dot(weights.to(rows[i].dtype), rows[i], totals[i]),)
    return updated
