"""A program's own tile: where it is, and reading and writing it. `row` and `channel` broadcast to its shape."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..rows import Rows, row_at
from .plans import TILE, Extent

LOG2E = tl.constexpr(1.4426950408889634)


class Place(NamedTuple):
    batch: Any
    head: Any
    tile: Any  # in its head
    number: Any  # the tile, counted through all heads
    block: Any  # likewise
    plan: Any  # in this launch


class Outputs(NamedTuple):
    """Without a sparse or a mixed output, or a gate, another tensor stands in and is never touched."""

    lse: Any
    sparse: Rows
    mixed: Rows
    coarse: Any
    gate: Rows
    keeps_sparse: Any  # flags are floats, on which Triton never specialises
    mixes: Any
    is_gated: Any
    factor: Any  # of the coarse branch, without a gate


class Gradient(NamedTuple):
    result: Rows
    pooled: Any  # a row for each block, added to all of its slots
    has_pooled: Any


@triton.jit
def locate(program: tl.tensor, first: tl.tensor, extent: Extent) -> Place:
    heads, tiles, tiles_per_block = extent
    number, plan = first * tiles_per_block + program, program // tiles_per_block
    return Place(number // tiles // heads, number // tiles % heads, number % tiles, number, first + plan, plan)


@triton.jit
def _tile_at(x: Rows, place: Place, row: tl.tensor, channel: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return row_at(x, (place.batch, place.head, place.tile * TILE + row), DIM) + channel


@triton.jit
def load_tile(x: Rows, place: Place, row: tl.tensor, channel: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(_tile_at(x, place, row, channel, DIM), channel < DIM, 0.0)


@triton.jit
def store_tile(x: Rows, place: Place, row: tl.tensor, channel: tl.tensor, values: tl.tensor, DIM: tl.constexpr) -> None:
    tl.store(_tile_at(x, place, row, channel, DIM), values, channel < DIM)


@triton.jit
def load_pooled(pooled: tl.tensor, place: Place, channel: tl.tensor, DIM: tl.constexpr) -> tl.tensor:
    return tl.load(pooled + place.block.to(tl.int64) * DIM + channel, channel < DIM, 0.0).to(tl.float32)


@triton.jit
def store_outputs(
    outputs: Outputs, place: Place, row: tl.tensor, channel: tl.tensor, out: tl.tensor, DIM: tl.constexpr
) -> None:
    if outputs.keeps_sparse != 0:
        store_tile(outputs.sparse, place, row, channel, out, DIM)
    if outputs.mixes != 0:
        coarse = load_pooled(outputs.coarse, place, channel, DIM)
        if outputs.is_gated != 0:
            out += coarse * load_tile(outputs.gate, place, row, channel, DIM).to(tl.float32)
        else:
            out += coarse * outputs.factor
        store_tile(outputs.mixed, place, row, channel, out, DIM)


@triton.jit
def store_gradient(
    gradient: Gradient, place: Place, row: tl.tensor, channel: tl.tensor, values: tl.tensor, DIM: tl.constexpr
) -> None:
    if gradient.has_pooled != 0:
        values += load_pooled(gradient.pooled, place, channel, DIM)
    store_tile(gradient.result, place, row, channel, values, DIM)


@triton.jit
def load_statistics(statistics: tl.tensor, place: Place, row: tl.tensor) -> Any:
    """Each row's log-sum-exp, and the dot product of its output and that output's gradient."""
    pair = statistics + 2 * (place.number.to(tl.int64) * TILE + row)
    return tl.load(pair), tl.load(pair + 1)
