"""Attention and its gradients. A program has one tile, and walks its block's plan."""

import triton
import triton.language as tl

from ...rows import Rows, row_at
from ..plans import TILE, Slab, open_plan, real_rows, rows_in_tile
from ..tiles import (
    LOG2E,
    Gradient,
    Outputs,
    Place,
    load_statistics,
    load_tile,
    locate,
    store_gradient,
    store_outputs,
)


@triton.jit
def _gather(
    x: Rows, place: Place, rows: tl.tensor, real: tl.tensor, channel: tl.tensor, DIM: tl.constexpr
) -> tl.tensor:
    """Padding is not read: it becomes zero."""
    starts = row_at(x, (place.batch, place.head, rows[:, None]), DIM)
    return tl.load(starts + channel, real[:, None] & (channel < DIM), 0.0)


@triton.jit
def attend_tile(
    slab: Slab,
    q: Rows, k: Rows, v: Rows, outputs: Outputs, DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    place = locate(tl.program_id(0), slab.first, slab.extent)
    plan = open_plan(slab.plans, place.plan, True)
    slot, channel = tl.arange(0, TILE), tl.arange(0, CHANNELS)[None, :]
    queries = load_tile(q, place, slot[:, None], channel, DIM)
    top, total = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.float32)
    out = tl.zeros([TILE, CHANNELS], tl.float32)
    for tile in range(plan.tiles):
        rows, real = rows_in_tile(plan, tile, slot)
        scores = tl.dot(queries, _gather(k, place, rows, real, channel, DIM).T) * (DIM**-0.5 * LOG2E)
        scores = tl.where(real[None, :], scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        decay, weights = tl.exp2(top - new_top), tl.exp2(scores - new_top[:, None])
        top, total = new_top, total * decay + tl.sum(weights, 1)
        out = tl.dot(weights.to(queries.dtype), _gather(v, place, rows, real, channel, DIM), out * decay[:, None])
    total = tl.where(total == 0, 1.0, total)
    tl.store(outputs.lse + place.number.to(tl.int64) * TILE + slot, top + tl.log2(total))
    store_outputs(outputs, place, slot[:, None], channel, out / total[:, None], DIM)


@triton.jit
def query_gradient(
    slab: Slab,
    q: Rows, grad: Rows, k: Rows, v: Rows, statistics: tl.tensor, used_rows: tl.tensor, dq: Gradient,
    DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    place = locate(tl.program_id(0), slab.first, slab.extent)
    used = tl.load(used_rows + place.number)
    plan = open_plan(slab.plans, place.plan, used > 0)
    slot, channel = tl.arange(0, TILE), tl.arange(0, CHANNELS)[None, :]
    queries, g = load_tile(q, place, slot[:, None], channel, DIM), load_tile(grad, place, slot[:, None], channel, DIM)
    lse, delta = load_statistics(statistics, place, slot[:, None])
    total = tl.zeros([TILE, CHANNELS], tl.float32)
    for tile in range(plan.tiles):
        rows, real = rows_in_tile(plan, tile, slot)
        keys, values = _gather(k, place, rows, real, channel, DIM), _gather(v, place, rows, real, channel, DIM)
        weights = tl.exp2(tl.where(real[None, :], tl.dot(queries, keys.T) * (DIM**-0.5 * LOG2E) - lse, float("-inf")))
        total = tl.dot((weights * (tl.dot(g, values.T) - delta)).to(keys.dtype), keys, total)
    store_gradient(dq, place, slot[:, None], channel, tl.where(slot[:, None] < used, total * DIM**-0.5, 0.0), DIM)


@triton.jit(do_not_specialize=["query_slots"], do_not_specialize_on_alignment=["sizes"])
def key_gradients(
    slab: Slab,
    k: Rows, v: Rows, q: Rows, grad: Rows, statistics: tl.tensor, query_slots: tl.tensor, sizes: tl.tensor,
    dk: Gradient, dv: Gradient, DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are transposed, so a key's padding stays in its own row until it is cleared."""
    place = locate(tl.program_id(0), slab.first, slab.extent)
    size = real_rows(sizes, place.tile, slab.extent.tiles_per_block)
    plan = open_plan(slab.plans, place.plan, size > 0)
    slot, channel = tl.arange(0, TILE), tl.arange(0, CHANNELS)[None, :]
    row = slot[:, None]
    keys, values = load_tile(k, place, row, channel, DIM), load_tile(v, place, row, channel, DIM)
    statistics += 2 * (place.number // slab.extent.tiles).to(tl.int64) * query_slots
    key_total, value_total = tl.zeros([TILE, CHANNELS], tl.float32), tl.zeros([TILE, CHANNELS], tl.float32)
    for tile in range(plan.tiles):
        rows, real = rows_in_tile(plan, tile, slot)
        queries, g = _gather(q, place, rows, real, channel, DIM), _gather(grad, place, rows, real, channel, DIM)
        lse, delta = tl.load(statistics + 2 * rows, real, 0.0), tl.load(statistics + 2 * rows + 1, real, 0.0)
        weights = tl.exp2(tl.dot(keys, queries.T) * (DIM**-0.5 * LOG2E) - lse[None, :])
        value_total = tl.dot(weights.to(g.dtype), g, value_total)
        key_total = tl.dot((weights * (tl.dot(values, g.T) - delta[None, :])).to(g.dtype), queries, key_total)
    store_gradient(dk, place, row, channel, tl.where(row < size, key_total * DIM**-0.5, 0.0), DIM)
    store_gradient(dv, place, row, channel, tl.where(row < size, value_total, 0.0), DIM)
