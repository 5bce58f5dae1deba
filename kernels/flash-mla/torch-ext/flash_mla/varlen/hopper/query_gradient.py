"""The gradient of a tile of queries, which meets its keys from the diagonal backwards."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ..._runtime.ptx import uniform
from ..sequences import LOG2E, Place, Tiling, count_heads, count_statistics, keys_seen, locate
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
from .protocol import OWN, READERS, ROWS, Tiles, acquire, fill, fill_own, new_tiles, release


class Rings(NamedTuple):
    q: Tiles
    grad: Tiles
    k: Tiles
    v: Tiles


@gluon.jit
def _load(rings: Rings, q: gl.tuple, k: gl.tuple, v: gl.tuple, grad: gl.tuple, place: Place, kv_head: tensor) -> None:
    STEP: constexpr = rings.k.pieces[0].shape[1]
    fill_own(rings.q, q, place.head, place.q_start, place.first)
    fill_own(rings.grad, grad, place.head, place.q_start, place.first)
    seen = keys_seen(place, OWN)
    for step in range(gl.cdiv(seen, STEP)):
        fill(rings.k, k, step, kv_head, place.k_start, seen - (step + 1) * STEP)
        fill(rings.v, v, step, kv_head, place.k_start, seen - (step + 1) * STEP)


@gluon.jit
def _differentiate(
    rings: Rings, place: Place, scale: tensor, statistics: gl.tuple, dq: gl.tuple, HALF: constexpr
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


@gluon.jit
def differentiate_queries(
    tiling: Tiling,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    grad: gl.tuple,
    scale: tensor,
    statistics: tensor,
    dq: tensor,
) -> None:
    STAGES: constexpr = 2 if len(k) == 1 else 3
    place = locate(tiling, OWN, False)
    if place.first + OWN > 0:
        # Keys stay for a product longer than values do.
        rings = Rings(new_tiles(q, READERS), new_tiles(grad, READERS), new_tiles(k, STAGES + 1), new_tiles(v, STAGES))
        fence_async_shared()
        logs = statistics + 2 * place.head.to(gl.int64) * count_statistics(tiling) + place.statistics
        both, target = (logs, logs + count_statistics(tiling)), (dq, count_heads(tiling))
        gl.warp_specialize(
            [
                (_load, (rings, q, k, v, grad, place, place.head // tiling.group)),
                (_differentiate, (rings, place, scale, both, target, 0)),
                (_differentiate, (rings, place, scale, both, target, 1)),
            ],
            [4, 4],
            [240, 240],
        )
