"""Attention for a tile of queries, which meets its keys from the diagonal backwards."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ..._runtime.ptx import uniform
from ..sequences import LOG2E, Place, Tiling, count_heads, keys_seen, locate
from .products import as_operand, finish_sums, hide_unseen, start_dots, start_sums, store_tile, zero_tile
from .protocol import LEAD, OWN, READERS, ROWS, Tiles, acquire, fill, fill_own, new_tiles, release

STEP = constexpr(128)
NO_BASE = constexpr(-(2.0**126))  # before any visible key; finite, so that hidden ones give exp2(-inf)


class Rings(NamedTuple):
    q: Tiles
    k: Tiles
    v: Tiles


@gluon.jit
def _load(rings: Rings, q: gl.tuple, k: gl.tuple, v: gl.tuple, place: Place, kv_head: tensor) -> None:
    fill_own(rings.q, q, place.head, place.q_start, place.first)
    seen = keys_seen(place, OWN)
    steps = gl.cdiv(seen, STEP)
    # Keys are wanted a step before their values.
    for step in range(steps + 1):
        if step < steps:
            fill(rings.k, k, step, kv_head, place.k_start, seen - (step + 1) * STEP)
        if step > 0:
            fill(rings.v, v, step - 1, kv_head, place.k_start, seen - step * STEP)


@gluon.jit
def _thread_sums(weights: tensor) -> tensor:
    """A sum for each of the four lanes that share a row, which takes no shuffle."""
    return gl.sum(gl.sum(weights.reshape([ROWS, STEP // 8, 4, 2]), 3), 1)


@gluon.jit
def _weigh(
    products: tensor, base: tensor, sums: tensor, scale: tensor, place: Place, first_query: tensor, first_key: tensor
) -> gl.tuple:
    """A step's weights, the factor by which earlier ones decay, and the new base and sums."""
    # The scale is applied after taking maxima, which suits only a positive one.
    if (first_key < 0) | (first_key + STEP - 1 > first_query + place.reach) | (scale <= 0):
        products = hide_unseen(products * gl.where(scale > 0, 1.0, scale), place, first_query, first_key, float("-inf"))
    late_scale = gl.where(scale > 0, scale, 1.0) * LOG2E
    new_base = gl.maximum(base, gl.max(products, 1) * late_scale)
    decay = gl.exp2(base - new_base)
    weights = gl.exp2(products * late_scale - new_base[:, None])
    decayed = sums * gl.convert_layout(decay, gl.SliceLayout(1, sums.type.layout), assert_trivial=True)[:, None]
    return weights, decay, new_base, decayed + _thread_sums(weights)


@gluon.jit
def _attend(rings: Rings, place: Place, scale: tensor, out: gl.tuple, lse: tensor, HALF: constexpr) -> None:
    """`out` is a pointer and its number of heads; `lse` points at this sequence and head."""
    own, keys, values = rings
    DTYPE: constexpr = own.pieces[0].dtype
    first, seen = place.first + HALF * ROWS, uniform(keys_seen(place, OWN))
    steps = gl.cdiv(seen, STEP)
    totals = (zero_tile(LEAD),)
    base = gl.full([ROWS], NO_BASE, gl.float32, gl.SliceLayout(1, totals[0].type.layout))
    sums = _thread_sums(zero_tile(STEP))
    queries = acquire(own, HALF)
    if steps > 0:
        products = warpgroup_mma_wait(0, deps=[start_dots(queries, acquire(keys, 0))])
        release(keys, 0)
        weights, decay, base, sums = _weigh(products, base, sums, scale, place, first, seen - STEP)
        operand = as_operand(weights, DTYPE)
        for step in range(1, steps):
            # The previous step's values are added during this step's softmax.
            pending_products = start_dots(queries, acquire(keys, step))
            pending = start_sums(totals, operand, acquire(values, step - 1))
            products = warpgroup_mma_wait(1, deps=[pending_products])
            release(keys, step)
            weights, decay, base, sums = _weigh(products, base, sums, scale, place, first, seen - (step + 1) * STEP)
            acquire(values, step - 1)  # only for its loop, without which ptxas would wait before the softmax
            totals = (finish_sums(pending, operand)[0] * decay[:, None],)
            release(values, step - 1)
            operand = as_operand(weights, DTYPE)
        totals = finish_sums(start_sums(totals, operand, acquire(values, steps - 1)), operand)

    total = gl.convert_layout(gl.sum(sums, 1), base.type.layout, assert_trivial=True)
    positions = first + gl.arange(0, ROWS, base.type.layout)
    gl.store(lse + positions, (base + gl.log2(total)) / LOG2E, positions >= 0)
    normaliser = gl.where(total == 0, 0.0, 1.0 / total)[:, None]
    store_tile(out[0], out[1], place.head, place.q_start, first, totals, normaliser, queries)


@gluon.jit
def attend_queries(
    tiling: Tiling,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    scale: tensor,
    out: tensor,
    lse: tensor,
) -> None:
    place = locate(tiling, OWN, False)
    if place.first + OWN > 0:
        rings = Rings(new_tiles(q, READERS), new_tiles(k, 2), new_tiles(v, 2))
        fence_async_shared()
        outputs, logs = (out, count_heads(tiling)), lse + place.head.to(gl.int64) * tiling.total_q + place.q_start
        gl.warp_specialize(
            [
                (_load, (rings, q, k, v, place, place.head // tiling.group)),
                (_attend, (rings, place, scale, outputs, logs, 0)),
                (_attend, (rings, place, scale, outputs, logs, 1)),
            ],
            [4, 4],
            [240, 240],
        )
