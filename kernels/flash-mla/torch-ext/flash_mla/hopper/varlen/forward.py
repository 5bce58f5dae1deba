"""Attention for a tile of queries, which meets its keys from the diagonal backwards."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ...shared.sequences import GRID_ARGUMENTS, LOG2E, Grid, Place, count_heads, keys_seen, locate
from ..ptx import uniform
from ..softmax import NO_BASE
from .products import as_operand, finish_sums, hide_unseen, start_dots, start_sums, store_tile, zero_tile
from .rings import LEAD, OWN, ROWS, Ring, acquire, fill, fill_own, new_ring, release, sources

STEP = constexpr(128)


@gluon.jit
def _load(rings: gl.tuple, descriptors: gl.tuple, place: Place, kv_head: tensor) -> None:
    fill_own(rings[0], descriptors[0], place.head, place.q_start, place.first)
    seen = keys_seen(place, OWN)
    steps = gl.cdiv(seen, STEP)
    # Keys are wanted a step before their values.
    for step in range(steps + 1):
        if step < steps:
            fill(rings[1], descriptors[1], step, kv_head, place.k_start, seen - (step + 1) * STEP)
        if step > 0:
            fill(rings[2], descriptors[2], step - 1, kv_head, place.k_start, seen - step * STEP)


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
def _attend(
    own: Ring, keys: Ring, values: Ring, place: Place, scale: tensor, out: tensor, lse: tensor, HALF: constexpr
) -> None:
    """`out` is a pointer and its number of heads; `lse` points at this sequence and head."""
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


@gluon.jit(do_not_specialize=GRID_ARGUMENTS)
def attend_queries(
    q_offsets: tensor, k_offsets: tensor, batch: tensor, total_q: tensor, total_k: tensor,
    causal: tensor, together: tensor, group: tensor,
    q: tensor_descriptor, q_tail: tensor_descriptor, k: tensor_descriptor, k_tail: tensor_descriptor,
    v: tensor_descriptor, scale: tensor, out: tensor, lse: tensor,
) -> None:  # fmt: skip
    grid = Grid(q_offsets, k_offsets, batch, total_q, total_k, causal, together, group)
    place = locate(grid, OWN, False)
    if place.first + OWN > 0:
        descriptors = (sources(q, q_tail), sources(k, k_tail), (v,))
        own, keys, values = new_ring(descriptors[0], 2), new_ring(descriptors[1], 2), new_ring(descriptors[2], 2)
        fence_async_shared()
        outputs, logs = (out, count_heads(grid)), lse + place.head.to(gl.int64) * total_q + place.q_start
        gl.warp_specialize(
            [
                (_load, ((own, keys, values), descriptors, place, place.head // group)),
                (_attend, (own, keys, values, place, scale, outputs, logs, 0)),
                (_attend, (own, keys, values, place, scale, outputs, logs, 1)),
            ],
            [4, 4],
            [240, 240],
        )
