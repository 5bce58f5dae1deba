"""The gradients of a tile of keys and values, summed over the query heads that share them. A row of scores is a key."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ...shared.sequences import (
    GRID_ARGUMENTS,
    LOG2E,
    Grid,
    Place,
    count_heads,
    count_statistics,
    locate,
    queries_seeing,
)
from ..compat import start_bulk_load
from ..ptx import opaque, uniform
from .products import as_operand, finish_sums, product_layout, start_dots, start_sums, store_tile, zeros_like_pieces
from .rings import OWN, ROWS, acquire, fill, fill_own, new_ring, pieces_of, release, sources, stage_of

STATISTICS = constexpr(gl.NVMMASharedLayout(0, 32, rank=1))


@gluon.jit
def _load(
    rings: gl.tuple, descriptors: gl.tuple, statistics: shared_memory_descriptor, grid: Grid, place: Place
) -> None:
    STEP: constexpr = statistics.shape[1]
    for i in gl.static_range(2):
        fill_own(rings[i], descriptors[i], place.head, place.k_start, place.first)
    steps, step = gl.cdiv(queries_seeing(place), STEP), 0
    for head in range(place.head * grid.group, (place.head + 1) * grid.group):
        for passed in range(steps):
            first = place.q_length - (passed + 1) * STEP
            stage, barrier = fill(rings[2], descriptors[2], step, head, place.q_start, first, 2 * 4 * STEP)
            for i in gl.static_range(2):
                start = (2 * head + i) * count_statistics(grid) + place.statistics + first
                start_bulk_load(descriptors[3], [start], barrier, statistics.index(2 * stage + i))
            step += 1


@gluon.jit
def _differentiate(
    rings: gl.tuple, statistics: shared_memory_descriptor, place: Place, group: tensor, scale: tensor,
    targets: gl.tuple, HALF: constexpr,
) -> None:  # fmt: skip
    """`targets` are dk, dv and their number of heads."""
    own_keys, own_values, others = rings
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
        stage = stage_of(others, step)[0]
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


@gluon.jit(do_not_specialize=GRID_ARGUMENTS)
def differentiate_keys(
    q_offsets: tensor, k_offsets: tensor, batch: tensor, total_q: tensor, total_k: tensor,
    causal: tensor, together: tensor, group: tensor,
    q: tensor_descriptor, q_tail: tensor_descriptor, k: tensor_descriptor, k_tail: tensor_descriptor,
    v: tensor_descriptor, grad: tensor_descriptor, scale: tensor, statistics: tensor_descriptor, dk: tensor, dv: tensor,
) -> None:  # fmt: skip
    STEP: constexpr = statistics.block_type.shape[0]
    STAGES: constexpr = 3 if STEP == 64 else 6
    grid = Grid(q_offsets, k_offsets, batch, total_q, total_k, causal, together, group)
    place = locate(grid, OWN, True)
    if place.first + OWN > 0:
        descriptors = (sources(k, k_tail), (v,), (grad,) + sources(q, q_tail), statistics)
        rings = (new_ring(descriptors[0], 2), new_ring(descriptors[1], 2), new_ring(descriptors[2], STAGES))
        pairs = gl.allocate_shared_memory(gl.float32, [2 * STAGES, STEP], STATISTICS)
        fence_async_shared()
        targets = (dk, dv, count_heads(grid))
        gl.warp_specialize(
            [
                (_load, (rings, descriptors, pairs, grid, place)),
                (_differentiate, (rings, pairs, place, group, scale, targets, 0)),
                (_differentiate, (rings, pairs, place, group, scale, targets, 1)),
            ],
            [4, 4],
            [240, 240],
        )
