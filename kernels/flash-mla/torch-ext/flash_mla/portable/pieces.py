"""Tiles of any number of channels, as tuples of one or two *pieces* whose widths are powers of two."""

from typing import Any, NamedTuple

import triton
import triton.language as tl


class Strided(NamedTuple):
    """A tensor [tokens, heads, channels]."""

    data: Any
    token_stride: Any
    head_stride: Any


def cut_channels(channels: int) -> tuple[int, int]:
    """The widths of the lead and of the tail, which is 0 unless it saves padding. A dot needs at least 16."""
    whole = max(triton.next_power_of_2(channels), 16)
    tail = max(triton.next_power_of_2(max(channels - whole // 2, 1)), 16)
    return (whole // 2, tail) if tail < whole // 2 else (whole, 0)


@triton.jit
def contiguous(data: tl.tensor, heads: tl.tensor, DIM: tl.constexpr) -> Strided:
    return Strided(data, heads * DIM, DIM)


@triton.jit
def _starts(x: Strided, head: tl.tensor, start: tl.tensor, positions: tl.tensor) -> tl.tensor:
    return x.data + head.to(tl.int64) * x.head_stride + (start + positions).to(tl.int64)[:, None] * x.token_stride


@triton.jit
def load_tile(
    x: Strided, head: tl.tensor, start: tl.tensor, positions: tl.tensor,
    DIM: tl.constexpr, LEAD: tl.constexpr, TAIL: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """Negative positions read as zeros."""
    starts, real = _starts(x, head, start, positions), positions[:, None] >= 0
    channels = tl.arange(0, LEAD)[None, :]
    pieces = (tl.load(starts + channels, real & (channels < DIM), 0.0),)
    if TAIL > 0:
        channels = LEAD + tl.arange(0, TAIL)[None, :]
        pieces += (tl.load(starts + channels, real & (channels < DIM), 0.0),)
    return pieces


@triton.jit
def store_tile(
    x: Strided, head: tl.tensor, start: tl.tensor, positions: tl.tensor, pieces: tl.tuple, factor: tl.tensor,
    DIM: tl.constexpr,
) -> None:  # fmt: skip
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
