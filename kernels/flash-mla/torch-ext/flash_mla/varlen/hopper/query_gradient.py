"""The gradients of tiles of queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._runtime.ptx import opaque, uniform
from ..sequences import LOG2E
from .products import as_operand, finish_sums, hide_unseen, product_layout, start_dots, start_sums, zeros_like_pieces
from .protocol import (
    Item,
    Rings,
    acquire,
    fill,
    new_rings,
    new_tiles,
    read,
    release,
    stage_of,
    tiles_at,
)
from .results import Extent, rows_of, store_band
from .roles import Task, run_roles
from .schedule import Schedule, prefetch_offsets


@gluon.jit
def _load(others: gl.tuple, sources: gl.tuple, item: Item, taken: tensor, VARIANT: constexpr) -> None:
    for step in range(item.steps):
        first_key = item.end - (step + 1) * VARIANT.step
        fill(others[0], sources[:1], taken + step, item.other_head, item.other_start, first_key)
        fill(others[1], sources[1:], taken + step, item.other_head, item.other_start, first_key)


@gluon.jit
def _differentiate(rings: Rings, given: gl.tuple, item: Item, task: Task, VARIANT: constexpr) -> None:
    STEP: constexpr = VARIANT.step
    DTYPE: constexpr = rings.own.tensors[0][0].dtype
    keys, values = rings.others
    scale, statistics, dq, extent = given
    number, band, first, end, taken, steps = task
    last_seen, first_key = uniform(first + item.reach), end
    tokens, heads, real = rows_of(item, first, VARIANT.pack, product_layout(STEP))
    statistics += 2 * heads.to(gl.int64) * extent.tokens + tokens
    logs = gl.load(statistics, real, float("inf"))[:, None]
    deltas = gl.load(statistics + extent.tokens, real, 0.0)[:, None]
    totals, own_stage = zeros_like_pieces(acquire(rings.own, band)[0]), stage_of(rings.own, band)
    if steps == 0:
        release(rings.own, band)
    for step in range(taken, taken + steps):
        key_tile = acquire(keys, step)[0]
        # Opaque, or the products' descriptors would be hoisted into registers, which wide tiles cannot spare.
        queries, grads = tiles_at(rings.own, opaque(own_stage))
        pending_scores = start_dots(queries, key_tile)
        pending_products = start_dots(grads, acquire(values, step)[0])
        weights = gl.exp2(warpgroup_mma_wait(1, deps=[pending_scores]) * (scale * LOG2E) - logs)
        first_key -= STEP
        weights = hide_unseen(weights, last_seen, first_key, VARIANT.pack, 0.0)
        slopes = weights * (warpgroup_mma_wait(0, deps=[pending_products]) - deltas)
        slopes = as_operand(slopes, DTYPE, key_tile[0].shape[1])
        pending = start_sums(totals, slopes, key_tile)
        release(values, step)
        if step + 1 == taken + steps:
            release(rings.own, band)
        totals = finish_sums(pending, slopes)
        release(keys, step)
    item = read(rings.notes, number)
    store_band(dq, extent, item, first, totals, scale, DTYPE, VARIANT.key_dim, VARIANT.pack)


@gluon.jit
def differentiate_queries(
    schedule: Schedule,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    grad: gl.tuple,
    scale: tensor,
    statistics: tensor,
    dq: tensor,
    extent: Extent,
    VARIANT: constexpr,
) -> None:
    prefetch_offsets(schedule)
    keys = new_tiles((k,), VARIANT.stages[0])
    values = new_tiles((v,), VARIANT.stages[1])
    rings = new_rings((q, grad), (keys, values), VARIANT)
    gdc_wait()
    gdc_launch_dependents()  # only now, since `differentiate_keys` counts on that wait
    run_roles(rings, schedule, _load, ((q, grad), k, v), _differentiate, (scale, statistics, dq, extent), VARIANT)
