"""The gradients of tiles of keys and values, summed over the query heads that share them. A row of scores is a key.

The kernel needs nothing from the one before it, so its programs start as that one's end.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_launch_dependents

from ..._runtime import ring
from ..._runtime.gluon import start_load, sync_warps
from ..._runtime.ptx import opaque, uniform
from ..sequences import LOG2E
from .products import as_operand, columns_of, finish_sums, product_layout, start_dots, start_sums, zeros_like_pieces
from .protocol import (
    LANES,
    PLAIN,
    ROWS,
    Item,
    Rings,
    Tiles,
    acquire,
    fill,
    new_rings,
    new_tiles,
    read,
    release,
    stage_of,
    tiles_at,
)
from .results import Extent, store_band
from .roles import Task, run_roles
from .schedule import Schedule, prefetch_offsets


@gluon.jit
def _fill_statistics(
    steps: Tiles, stages: shared_memory_descriptor, step: tensor, source: tensor, total: tensor, first: tensor
) -> None:
    """Before the step's `fill`. TMA could not start at any token. Padding gets zeros, as its queries and grads do."""
    stage, phase = ring.stage_and_phase(steps.barriers, step)
    mbarrier.wait(steps.barriers.free.index(stage), phase ^ 1)
    positions = first + gl.arange(0, stages.shape[1], LANES)
    start_load(stages.index(2 * stage), source + positions, positions >= 0)
    start_load(stages.index(2 * stage + 1), source + total + positions, positions >= 0)
    async_copy.mbarrier_arrive(steps.barriers.filled.index(stage))  # holds the phase open until this lane's copies land
    sync_warps()  # every lane holds it before one of them arrives


@gluon.jit
def _load(others: gl.tuple, sources: gl.tuple, item: Item, taken: tensor, VARIANT: constexpr) -> None:
    descriptors, statistics, total, statistics_stages = sources
    head, passed = item.other_head, item.passed
    for step in range(taken, taken + item.steps):
        first = item.end - (passed + 1) * VARIANT.step
        source = statistics + 2 * head.to(gl.int64) * total + item.other_start
        _fill_statistics(others[0], statistics_stages, step, source, total, first)
        fill(others[0], descriptors, step, head, item.other_start, first)
        ends_lap = passed + 1 == item.lap
        head, passed = head + ends_lap.to(gl.int32), gl.where(ends_lap, 0, passed + 1)


@gluon.jit
def _differentiate(rings: Rings, given: gl.tuple, item: Item, task: Task, VARIANT: constexpr) -> None:
    STEP: constexpr = VARIANT.step
    SCORES: constexpr = product_layout(STEP)
    COLUMNS: constexpr = gl.SliceLayout(0, SCORES)
    DTYPE: constexpr = rings.own.tensors[0][0].dtype
    own, others = rings.own, rings.others[0]
    scale, statistics, dk, dv, extent = given
    number, band, first, end, taken, steps = task
    # How far the last key that a lap's first query sees lies beyond this band's first.
    farthest, lap, passed = uniform(end - STEP + item.reach - first), uniform(item.lap), uniform(item.passed)
    key_totals, value_totals = zeros_like_pieces(tiles_at(others, 0)[0]), zeros_like_pieces(tiles_at(others, 0)[1])
    acquire(own, band)
    own_stage = stage_of(own, band)
    for step in range(taken, taken + steps):
        queries, grads = acquire(others, step)
        stage = stage_of(others, step)
        # Opaque, or the products' descriptors would be hoisted into registers, of which none is spare.
        pending_scores = start_dots(tiles_at(own, opaque(own_stage))[0], queries)
        if VARIANT.wants_keys:
            pending_products = start_dots(tiles_at(own, opaque(own_stage))[1], grads)
        scores = warpgroup_mma_wait(1 if VARIANT.wants_keys else 0, deps=[pending_scores])
        weights = gl.exp2(scores * (scale * LOG2E) - statistics.index(2 * stage).load(COLUMNS)[None, :])
        lead = farthest - passed * STEP
        if lead < ROWS - 1:
            query, lane = columns_of(weights)
            row = gl.arange(0, ROWS, gl.SliceLayout(1, SCORES))[:, None]
            weights = gl.where(query >= row - lead - lane, weights, 0.0)
        if VARIANT.wants_keys:
            products = warpgroup_mma_wait(0, deps=[pending_products])
            slopes = weights * (products - statistics.index(2 * stage + 1).load(COLUMNS)[None, :])
            slopes = as_operand(slopes, DTYPE, queries[0].shape[1])
        if VARIANT.wants_values:
            operand = as_operand(weights, DTYPE, grads[0].shape[1])
            pending_values = start_sums(value_totals, operand, grads)
        if VARIANT.wants_keys:
            key_totals = finish_sums(start_sums(key_totals, slopes, queries), slopes)
        if VARIANT.wants_values:
            value_totals = finish_sums(pending_values, operand)
        release(others, step)
        passed = gl.where(passed + 1 == lap, 0, passed + 1)
    item = read(rings.notes, number)
    release(own, band)
    if VARIANT.wants_keys:
        store_band(dk, extent, item, first, key_totals, scale, DTYPE, VARIANT.key_dim, 1)
    if VARIANT.wants_values:
        store_band(dv, extent, item, first, value_totals, 1.0, DTYPE, VARIANT.value_dim, 1)


@gluon.jit
def differentiate_keys(
    schedule: Schedule,
    q: gl.tuple,
    k: gl.tuple,
    v: gl.tuple,
    grad: gl.tuple,
    scale: tensor,
    statistics: tensor,
    dk: tensor,
    dv: tensor,
    extent: Extent,
    VARIANT: constexpr,
) -> None:
    prefetch_offsets(schedule)
    gdc_launch_dependents()
    if VARIANT.wants_keys:
        own = (k, v)
    else:
        own = (k,)
    steps = new_tiles((q, grad), VARIANT.stages[0])
    rings = new_rings(own, (steps,), VARIANT)
    # Two rows for each stage of `steps`, under its barriers.
    stages = gl.allocate_shared_memory(gl.float32, [2 * VARIANT.stages[0], VARIANT.step], PLAIN)
    sources = (own, (q, grad), statistics, schedule.sequences.total_q, stages)
    run_roles(rings, schedule, _load, sources, _differentiate, (scale, stages, dk, dv, extent), VARIANT)
