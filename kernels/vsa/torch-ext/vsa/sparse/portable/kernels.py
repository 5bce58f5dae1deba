"""Attention and its gradients. A program has one tile, and walks its block's plan in steps of some rows.

Channels are held in pieces. Triton gives each warp its own rows of a product only if that is no wider than it is tall,
and otherwise passes the weights through shared memory.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from ...rows import Rows, row_at
from ..plans import TILE, Plan, Slab, open_plan, real_rows, rows_of_entry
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


class Form(NamedTuple):
    dim: int
    piece: int  # channels
    step: int  # rows


@triton.jit
def _channels(FORM: tl.constexpr) -> tl.tuple:
    PIECE: tl.constexpr = FORM.piece
    DIM: tl.constexpr = FORM.dim
    channels = ()
    for first in tl.static_range(0, DIM, PIECE):
        channels += (first + tl.arange(0, PIECE)[None, :],)
    return channels


@triton.jit
def _load_own(x: Rows, place: Place, FORM: tl.constexpr) -> tl.tuple:
    return [load_tile(x, place, tl.arange(0, TILE)[:, None], channel, FORM.dim) for channel in _channels(FORM)]


@triton.jit
def _rows_in_step(plan: Plan, first: tl.tensor, STEP: tl.constexpr) -> tl.tuple:
    """An entry is loaded once for its 16 slots, or Triton would copy it to shared memory for each."""
    entries = tl.load(plan.entries + first // 16 + tl.arange(0, STEP // 16))
    rows, real = rows_of_entry(entries[:, None], tl.arange(0, 16)[None, :])
    return rows.reshape(STEP), real.reshape(STEP)


@triton.jit
def _gather(x: Rows, place: Place, rows: tl.tensor, real: tl.tensor, FORM: tl.constexpr) -> tl.tuple:
    """Padding is not read: it becomes zero."""
    starts = row_at(x, (place.batch, place.head, rows[:, None]), FORM.dim)
    return [tl.load(starts + channel, real[:, None] & (channel < FORM.dim), 0.0) for channel in _channels(FORM)]


@triton.jit
def _new_sums(FORM: tl.constexpr) -> tl.tuple:
    return [tl.zeros([TILE, channel.shape[1]], tl.float32) for channel in _channels(FORM)]


@triton.jit
def _scores(own: tl.tuple, others: tl.tuple) -> tl.tensor:
    scores = tl.dot(own[0], others[0].T)
    for i in tl.static_range(1, len(own)):
        scores = tl.dot(own[i], others[i].T, scores)
    return scores


@triton.jit
def _add_weighted(sums: tl.tuple, weights: tl.tensor, others: tl.tuple) -> tl.tuple:
    added, weights = (), weights.to(others[0].dtype)
    for i in tl.static_range(len(sums)):
        added += (tl.dot(weights, others[i], sums[i]),)
    return added


@triton.jit
def _hide_gaps(scores: tl.tensor, plan: Plan, first: tl.tensor) -> tl.tensor:
    if first >= plan.gapless * TILE:
        scores = tl.where(_rows_in_step(plan, first, scores.shape[1])[1][None, :], scores, float("-inf"))
    return scores


@triton.jit
def _store_sums(
    gradient: Gradient, place: Place, sums: tl.tuple, factor: tl.tensor, size: tl.tensor, FORM: tl.constexpr
) -> None:
    row, channels = tl.arange(0, TILE)[:, None], _channels(FORM)
    for i in tl.static_range(len(sums)):
        store_gradient(gradient, place, row, channels[i], tl.where(row < size, sums[i] * factor, 0.0), FORM.dim)


@triton.jit
def attend_tile(slab: Slab, q: Rows, k: Rows, v: Rows, outputs: Outputs, FORM: tl.constexpr) -> None:
    SCALE: tl.constexpr = FORM.dim**-0.5 * LOG2E
    STEP: tl.constexpr = FORM.step
    place = locate(tl.program_id(0), slab.first, slab.extent)
    plan = open_plan(slab.plans, place.plan, True)
    queries, out = _load_own(q, place, FORM), _new_sums(FORM)
    top, total = tl.full([TILE], float("-inf"), tl.float32), tl.zeros([TILE], tl.float32)
    for first in range(0, plan.tiles * TILE, STEP):
        rows, real = _rows_in_step(plan, first, STEP)
        scores = _hide_gaps(_scores(queries, _gather(k, place, rows, real, FORM)), plan, first)
        new_top = tl.maximum(top, tl.max(scores, 1))
        # Subtracted before scaling: a fused multiply-add would leave a huge top's rounding error in the exponent.
        decay, weights = tl.exp2((top - new_top) * SCALE), tl.exp2((scores - new_top[:, None]) * SCALE)
        top, total = new_top, total * decay + tl.sum(weights, 1)
        out = _add_weighted([piece * decay[:, None] for piece in out], weights, _gather(v, place, rows, real, FORM))
    slot, channels, total = tl.arange(0, TILE), _channels(FORM), tl.where(total == 0, 1.0, total)
    tl.store(outputs.lse + place.number.to(tl.int64) * TILE + slot, top * SCALE + tl.log2(total))
    for i in tl.static_range(len(out)):
        store_outputs(outputs, place, slot[:, None], channels[i], out[i] / total[:, None], FORM.dim)


@triton.jit
def query_gradient(
    slab: Slab,
    q: Rows, grad: Rows, k: Rows, v: Rows, statistics: tl.tensor, used_rows: tl.tensor, dq: Gradient,
    FORM: tl.constexpr,
) -> None:  # fmt: skip
    STEP: tl.constexpr = FORM.step
    place = locate(tl.program_id(0), slab.first, slab.extent)
    used = tl.load(used_rows + place.number)
    plan = open_plan(slab.plans, place.plan, used > 0)
    queries, g, total = _load_own(q, place, FORM), _load_own(grad, place, FORM), _new_sums(FORM)
    lse, delta = load_statistics(statistics, place, tl.arange(0, TILE)[:, None])
    for first in range(0, plan.tiles * TILE, STEP):
        rows, real = _rows_in_step(plan, first, STEP)
        keys, values = _gather(k, place, rows, real, FORM), _gather(v, place, rows, real, FORM)
        weights = tl.exp2(_hide_gaps(_scores(queries, keys) * (FORM.dim**-0.5 * LOG2E) - lse, plan, first))
        total = _add_weighted(total, weights * (_scores(g, values) - delta), keys)
    _store_sums(dq, place, total, FORM.dim**-0.5, used, FORM)


@triton.jit(do_not_specialize=["query_slots"], do_not_specialize_on_alignment=["sizes"])
def key_gradients(
    slab: Slab,
    k: Rows, v: Rows, q: Rows, grad: Rows, statistics: tl.tensor, query_slots: tl.tensor, sizes: tl.tensor,
    dk: Gradient, dv: Gradient, FORM: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are transposed, so a key's padding stays in its own row until it is cleared."""
    STEP: tl.constexpr = FORM.step
    # A video's clipped blocks come last. Their means stand out, so they are selected most, and should start first.
    place = locate(tl.num_programs(0) - 1 - tl.program_id(0), slab.first, slab.extent)
    size = real_rows(sizes, place.tile, slab.extent.tiles_per_block)
    plan = open_plan(slab.plans, place.plan, size > 0)
    keys, values = _load_own(k, place, FORM), _load_own(v, place, FORM)
    statistics += 2 * (place.number // slab.extent.tiles).to(tl.int64) * query_slots
    key_total, value_total = _new_sums(FORM), _new_sums(FORM)
    for first in range(0, plan.tiles * TILE, STEP):
        rows, real = _rows_in_step(plan, first, STEP)
        queries, g = _gather(q, place, rows, real, FORM), _gather(grad, place, rows, real, FORM)
        lse, delta = tl.load(statistics + 2 * rows, real, 0.0), tl.load(statistics + 2 * rows + 1, real, 0.0)
        weights = tl.exp2(_scores(keys, queries) * (FORM.dim**-0.5 * LOG2E) - lse[None, :])
        value_total = _add_weighted(value_total, weights, g)
        key_total = _add_weighted(key_total, weights * (_scores(values, g) - delta[None, :]), queries)
    _store_sums(dk, place, key_total, FORM.dim**-0.5, size, FORM)
    _store_sums(dv, place, value_total, 1.0, size, FORM)
