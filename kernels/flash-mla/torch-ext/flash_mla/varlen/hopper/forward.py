"""Attention for tiles of queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._runtime.ptx import uniform
from ..sequences import LOG2E
from .products import (
    as_operand,
    finish_sums,
    hide_unseen,
    product_layout,
    start_dots,
    start_sums,
    zero_tile,
    zeros_like_pieces,
)
from .protocol import (
    ROWS,
    Item,
    Rings,
    acquire,
    fill,
    new_rings,
    new_tiles,
    release,
    tiles_at,
)
from .results import Extent, rows_of, store_band
from .roles import Task, run_roles
from .schedule import Schedule, prefetch_offsets

NO_BASE = constexpr(-(2.0**126))  # before any visible key; finite, so that hidden ones give exp2(-inf)


@gluon.jit
def _load(others: gl.tuple, sources: gl.tuple, item: Item, taken: tensor, VARIANT: constexpr) -> None:
    # Keys are wanted a step before their values.
    for step in range(item.steps + 1):
        end = item.end - step * VARIANT.step
        if step < item.steps:
            fill(others[0], sources[:1], taken + step, item.other_head, item.other_start, end - VARIANT.step)
        if step > 0:
            fill(others[1], sources[1:], taken + step - 1, item.other_head, item.other_start, end)


@gluon.jit
def _thread_sums(weights: tensor) -> tensor:
    """A sum for each of the four lanes that share a row, which takes no shuffle."""
    return gl.sum(gl.sum(weights.reshape([ROWS, weights.shape[1] // 8, 4, 2]), 3), 1)


@gluon.jit
def _along_rows(x: tensor, like: tensor) -> tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _scaled(totals: gl.tuple, factors: tensor) -> gl.tuple:
    scaled = ()
    for i in gl.static_range(len(totals)):
        scaled += (totals[i] * _along_rows(factors, totals[i]),)
    return scaled


@gluon.jit
def _weigh(
    products: tensor, base: tensor, sums: tensor, scale: tensor, last_seen: tensor, first_key: tensor, PACK: constexpr
) -> gl.tuple:
    """A step's weights, the factor by which earlier ones decay, and the new base and sums."""
    # Long loops, which have the large steps, then mostly take one branch and not three.
    if (products.shape[1] < 128) | (scale <= 0) | (first_key < 0) | (first_key + products.shape[1] - 1 > last_seen):
        # The scale is applied after taking maxima, which suits only a positive one.
        if scale <= 0:
            products *= scale
        products = hide_unseen(products, last_seen, first_key, PACK, float("-inf"))
    late_scale = gl.where(scale > 0, scale, 1.0) * LOG2E
    maxima = gl.max(gl.max(products.reshape([ROWS, products.shape[1] // 16, 16]), 1), 1)  # in several short chains
    new_base = gl.maximum(base, gl.convert_layout(maxima, base.type.layout, assert_trivial=True) * late_scale)
    decay = gl.exp2(base - new_base)
    weights = gl.exp2(products * late_scale - new_base[:, None])
    return weights, decay, new_base, sums * _along_rows(decay, sums) + _thread_sums(weights)


@gluon.jit
def _attend(rings: Rings, given: gl.tuple, item: Item, task: Task, VARIANT: constexpr) -> None:
    STEP: constexpr = VARIANT.step
    DTYPE: constexpr = rings.own.tensors[0][0].dtype
    LEAD: constexpr = rings.others[1].tensors[0][0].shape[2]
    PIPELINED: constexpr = VARIANT.registers > 128  # which holds two steps' scores
    keys, values = rings.others
    scale, out, lse, extent = given
    _, band, first, end, taken, steps = task
    last_seen, first_key = uniform(first + item.reach), end - STEP
    totals, sums = zeros_like_pieces(tiles_at(values, 0)[0]), _thread_sums(zero_tile(STEP))
    base = gl.full([ROWS], NO_BASE, gl.float32, gl.SliceLayout(1, product_layout(STEP)))
    queries = acquire(rings.own, band)[0]
    last = taken + steps - 1
    products = warpgroup_mma_wait(0, deps=[start_dots(queries, acquire(keys, taken)[0])])
    release(keys, taken)
    if steps == 1:
        release(rings.own, band)
    weights, decay, base, sums = _weigh(products, base, sums, scale, last_seen, first_key, VARIANT.pack)
    operand = as_operand(weights, DTYPE, LEAD)
    for step in range(taken + 1, last + 1):
        if PIPELINED:
            # The previous step's values are added during this step's softmax.
            pending_products = start_dots(queries, acquire(keys, step)[0])
            pending = start_sums(totals, operand, acquire(values, step - 1)[0])
            products = warpgroup_mma_wait(1, deps=[pending_products])
        else:
            totals = finish_sums(start_sums(totals, operand, acquire(values, step - 1)[0]), operand)
            release(values, step - 1)
            products = warpgroup_mma_wait(0, deps=[start_dots(queries, acquire(keys, step)[0])])
        release(keys, step)
        if step == last:
            release(rings.own, band)
        first_key -= STEP
        weights, decay, base, sums = _weigh(products, base, sums, scale, last_seen, first_key, VARIANT.pack)
        if PIPELINED:
            acquire(values, step - 1)  # only for its loop, without which ptxas would wait before the softmax
            totals = finish_sums(pending, operand)
            release(values, step - 1)
        totals, operand = _scaled(totals, decay), as_operand(weights, DTYPE, LEAD)
    pending = start_sums(totals, operand, acquire(values, last)[0])
    acquire(values, last)  # likewise, before and after what is to run beside the sums

    total = gl.convert_layout(gl.sum(sums, 1), base.type.layout, assert_trivial=True)
    tokens, heads, real = rows_of(item, first, VARIANT.pack, product_layout(STEP))
    logs = lse + (item.part * extent.heads + heads).to(gl.int64) * extent.tokens + tokens
    gl.store(logs, (base + gl.log2(total)) * (1 / LOG2E), real)
    normaliser = gl.where(total == 0, 0.0, 1.0 / total)
    acquire(values, last)
    totals = _scaled(finish_sums(pending, operand), normaliser)
    release(values, last)
    store_band(out, extent, item, first, totals, 1.0, DTYPE, VARIANT.value_dim, VARIANT.pack)


@gluon.jit
def attend_queries(
    schedule: Schedule,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    scale: tensor,
    out: tensor,
    lse: tensor,
    extent: Extent,
    VARIANT: constexpr,
) -> None:
    prefetch_offsets(schedule)
    keys = new_tiles((k,), VARIANT.stages[0])
    values = new_tiles((v,), VARIANT.stages[1])
    rings = new_rings((q,), (keys, values), VARIANT)
    if schedule.is_queued == 0:  # otherwise the launch before is `clear_counter`, which waited for all earlier ones
        gdc_wait()
    gdc_launch_dependents()
    run_roles(rings, schedule, _load, ((q,), k, v), _attend, (scale, out, lse, extent), VARIANT)
