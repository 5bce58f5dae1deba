"""The gradient of a tile of queries, which meets its keys from the diagonal backwards."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ...shared.sequences import GRID_ARGUMENTS, LOG2E, Grid, Place, count_heads, count_statistics, keys_seen, locate
from ..ptx import uniform
from .products import (
    as_operand,
    finish_sums,
    hide_unseen,
    product_layout,
    start_dots,
    start_sums,
    store_tile,
    zeros_like_pieces,
)
from .rings import OWN, ROWS, acquire, fill, fill_own, new_ring, release, sources


@gluon.jit
def _load(rings: gl.tuple, descriptors: gl.tuple, place: Place, kv_head: tensor) -> None:
    STEP: constexpr = rings[2].pieces[0].shape[1]
    for i in gl.static_range(2):
        fill_own(rings[i], descriptors[i], place.head, place.q_start, place.first)
    seen = keys_seen(place, OWN)
    for step in range(gl.cdiv(seen, STEP)):
        for i in gl.static_range(2, 4):
            fill(rings[i], descriptors[i], step, kv_head, place.k_start, seen - (step + 1) * STEP)


@gluon.jit
def _differentiate(
    rings: gl.tuple, place: Place, scale: tensor, statistics: gl.tuple, dq: gl.tuple, HALF: constexpr
) -> None:
    """`statistics` point at this sequence and head; `dq` is a pointer and its number of heads."""
    own_queries, own_grads, keys, values = rings
    STEP: constexpr = keys.pieces[0].shape[1]
    first, seen = place.first + HALF * ROWS, uniform(keys_seen(place, OWN))
    positions = first + gl.arange(0, ROWS, gl.SliceLayout(1, product_layout(STEP)))[:, None]
    logs = gl.load(statistics[0] + positions, positions >= 0, float("inf"))
    deltas = gl.load(statistics[1] + positions, positions >= 0, 0.0)
    queries, grads = acquire(own_queries, HALF), acquire(own_grads, HALF)
    totals = zeros_like_pieces(queries)
    for step in range(gl.cdiv(seen, STEP)):
        key_tile = acquire(keys, step)
        pending_scores = start_dots(queries, key_tile)
        pending_products = start_dots(grads, acquire(values, step))
        weights = gl.exp2(warpgroup_mma_wait(1, deps=[pending_scores]) * (scale * LOG2E) - logs)
        first_key = seen - (step + 1) * STEP
        if (first_key < 0) | (first_key + STEP - 1 > first + place.reach):
            weights = hide_unseen(weights, place, first, first_key, 0.0)
        slopes = as_operand(weights * (warpgroup_mma_wait(0, deps=[pending_products]) - deltas), key_tile[0].dtype)
        pending = start_sums(totals, slopes, key_tile)
        release(values, step)
        totals = finish_sums(pending, slopes)
        release(keys, step)
    store_tile(dq[0], dq[1], place.head, place.q_start, first, totals, scale, queries)


@gluon.jit(do_not_specialize=GRID_ARGUMENTS)
def differentiate_queries(
    q_offsets: tensor, k_offsets: tensor, batch: tensor, total_q: tensor, total_k: tensor,
    causal: tensor, together: tensor, group: tensor,
    q: tensor_descriptor, q_tail: tensor_descriptor, k: tensor_descriptor, k_tail: tensor_descriptor,
    v: tensor_descriptor, grad: tensor_descriptor, scale: tensor, statistics: tensor, dq: tensor,
) -> None:  # fmt: skip
    grid = Grid(q_offsets, k_offsets, batch, total_q, total_k, causal, together, group)
    place = locate(grid, OWN, False)
    if place.first + OWN > 0:
        descriptors = (sources(q, q_tail), (grad,), sources(k, k_tail), (v,))
        # Keys stay for a product longer than values do.
        rings = (
            new_ring(descriptors[0], 2), new_ring(descriptors[1], 2),
            new_ring(descriptors[2], 3 if k_tail is None else 4), new_ring(descriptors[3], 2 if k_tail is None else 3),
        )  # fmt: skip
        fence_async_shared()
        logs = statistics + 2 * place.head.to(gl.int64) * count_statistics(grid) + place.statistics
        both, target = (logs, logs + count_statistics(grid)), (dq, count_heads(grid))
        gl.warp_specialize(
            [
                (_load, (rings, descriptors, place, place.head // group)),
                (_differentiate, (rings, place, scale, both, target, 0)),
                (_differentiate, (rings, place, scale, both, target, 1)),
            ],
            [4, 4],
            [240, 240],
        )
