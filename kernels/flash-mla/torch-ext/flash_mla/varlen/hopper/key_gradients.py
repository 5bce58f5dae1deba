"""The gradients of a tile of keys and values, summed over the query heads that share them. A row of scores is a key."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.gluon import start_bulk_load
from ..._runtime.ptx import opaque, uniform
from ..sequences import (
    LOG2E,
    Place,
    Tiling,
    count_heads,
    count_statistics,
    locate,
    queries_seeing,
)
from .products import as_operand, finish_sums, product_layout, start_dots, start_sums, store_tile, zeros_like_pieces
from .protocol import OWN, READERS, ROWS, Tiles, acquire, fill, fill_own, new_tiles, pieces_of, release, stage_of

STATISTICS = constexpr(gl.NVMMASharedLayout(0, 32, rank=1))


class Rings(NamedTuple):
    k: Tiles
    v: Tiles
    steps: Tiles  # the grads' piece, then the queries'
    statistics: shared_memory_descriptor  # two rows for each stage of `steps`, under its barriers


class Sources(NamedTuple):
    """The descriptors that fill them."""

    k: gl.tuple
    v: gl.tuple
    steps: gl.tuple
    statistics: tensor_descriptor


@gluon.jit
def _load(rings: Rings, sources: Sources, tiling: Tiling, place: Place) -> None:
    STEP: constexpr = rings.statistics.shape[1]
    fill_own(rings.k, sources.k, place.head, place.k_start, place.first)
    fill_own(rings.v, sources.v, place.head, place.k_start, place.first)
    steps, step = gl.cdiv(queries_seeing(place), STEP), 0
    for head in range(place.head * tiling.group, (place.head + 1) * tiling.group):
        for passed in range(steps):
            first = place.q_length - (passed + 1) * STEP
            stage, barrier = fill(rings.steps, sources.steps, step, head, place.q_start, first, 2 * 4 * STEP)
            for i in gl.static_range(2):
                start = (2 * head + i) * count_statistics(tiling) + place.statistics + first
                start_bulk_load(sources.statistics, [start], barrier, rings.statistics.index(2 * stage + i))
            step += 1


@gluon.jit
def _differentiate(
    rings: Rings, place: Place, group: tensor, scale: tensor, targets: gl.tuple, HALF: constexpr
) -> None:
    """`targets` are dk, dv and their number of heads."""
    own_keys, own_values, others, statistics = rings
    STEP: constexpr = statistics.shape[1]
    SCORES: constexpr = product_layout(STEP)
    COLUMNS: constexpr = gl.SliceLayout(0, SCORES)
    DTYPE: constexpr = own_keys.pieces[0].dtype
    first, steps = place.first + HALF * ROWS, uniform(gl.cdiv(queries_seeing(place), STEP))
    keys, values = acquire(own_keys, HALF), acquire(own_values, HALF)
    key_totals, value_totals = zeros_like_pieces(keys), zeros_like_pieces(values)
    # How far the last key that a step's first query sees lies beyond this warpgroup's first.
    farthest = uniform(place.q_length - STEP + place.reach - first)
    passed = 0
    for step in range(uniform(group) * steps):
        pieces = acquire(others, step)
        queries, grads = pieces[1:], pieces[:1]
        stage = stage_of(others, step)
        # Opaque, or the products' descriptors would be hoisted into registers, of which none is spare.
        pending_scores = start_dots(pieces_of(own_keys, opaque(HALF)), queries)
        pending_products = start_dots(pieces_of(own_values, opaque(HALF)), grads)
        scores = warpgroup_mma_wait(1, deps=[pending_scores])
        weights = gl.exp2(scores * (scale * LOG2E) - statistics.index(2 * stage).load(COLUMNS)[None, :])
        lead = farthest - passed * STEP
        if lead < ROWS - 1:
            first_query = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES)) - lead
            weights = gl.where(gl.arange(0, STEP, COLUMNS)[None, :] >= first_query[:, None], weights, 0.0)
        products = warpgroup_mma_wait(0, deps=[pending_products])
        slopes = as_operand(weights * (products - statistics.index(2 * stage + 1).load(COLUMNS)[None, :]), DTYPE)
        operand = as_operand(weights, DTYPE)
        pending_values, pending_keys = start_sums(value_totals, operand, grads), start_sums(key_totals, slopes, queries)
        value_totals, key_totals = finish_sums(pending_values, operand), finish_sums(pending_keys, slopes)
        release(others, step)
        passed = gl.where(passed + 1 == steps, 0, passed + 1)
    dk, dv, heads = targets
    store_tile(dk, heads, place.head, place.k_start, first, key_totals, scale, keys)
    store_tile(dv, heads, place.head, place.k_start, first, value_totals, 1.0, values)


@gluon.jit
def differentiate_keys(
    tiling: Tiling,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    grad: gl.tuple,
    scale: tensor,
    statistics: tensor_descriptor,
    dk: tensor,
    dv: tensor,
) -> None:
    STEP: constexpr = statistics.block_type.shape[0]
    STAGES: constexpr = 3 if STEP == 64 else 6
    place = locate(tiling, OWN, True)
    if place.first + OWN > 0:
        sources = Sources(k, v, grad + q, statistics)
        rings = Rings(
            new_tiles(k, READERS),
            new_tiles(v, READERS),
            new_tiles(sources.steps, STAGES),
            gl.allocate_shared_memory(gl.float32, [2 * STAGES, STEP], STATISTICS),
        )
        fence_async_shared()
        targets = (dk, dv, count_heads(tiling))
        gl.warp_specialize(
            [
                (_load, (rings, sources, tiling, place)),
                (_differentiate, (rings, place, tiling.group, scale, targets, 0)),
                (_differentiate, (rings, place, tiling.group, scale, targets, 1)),
            ],
            [4, 4],
            [240, 240],
        )
