"""The gradients of a whole tile. The program's own rows are the left side of its scores."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import opaque
from ..._runtime.ring import new_barriers
from ...rows import Rows
from ..plans import TILE, Plan
from ..tiles import LOG2E, Gradient, Place, load_statistics, store_gradient
from .fetch import PairSource, fetch, first_entry, new_pair_stages, new_stages, retire
from .products import (
    SCORES,
    as_left_side,
    as_operand,
    coordinates,
    fill_gaps,
    load_own,
    memory_layout,
    start_scores,
    zero_tile,
)

# A tile's 64 pairs of statistics, each in the threads that hold its column of the scores.
_PAIRS = constexpr(
    gl.DistributedLinearLayout([[1], [2], [16], [32], [64]], [[4], [8], [0], [0], [0]], [[0], [0]], [], [128])
)


@gluon.jit
def _store(gradient: Gradient, place: Place, total: tensor, size: tensor, DIM: constexpr) -> None:
    row, channel = coordinates(DIM)
    total = gl.where(row < size, gl.convert_layout(total, memory_layout(DIM)), 0.0)
    store_gradient(gradient, place, row, channel, total, DIM)


@gluon.jit
def query_gradient(
    q: Rows, grad: Rows, sources: gl.tuple, statistics: tensor, dq: Gradient,
    place: Place, plan: Plan, used: tensor, DIM: constexpr,
) -> None:  # fmt: skip
    """A warpgroup has one tile of queries and of their gradients, and three stages."""
    keys, values, loaded = new_stages(q, 3, DIM), new_stages(q, 3, DIM), new_barriers(3, 1)
    fence_async_shared()
    own_queries, own_grads = load_own(q, place, DIM), load_own(grad, place, DIM)
    lse, delta = load_statistics(statistics, place, gl.arange(0, TILE, gl.SliceLayout(1, SCORES))[:, None])
    for tile in range(2):
        fetch(sources, (keys, values), loaded, tile, place, plan, tile, first_entry(plan, tile))
    entry = first_entry(plan, 2)
    queries, g = as_left_side(own_queries, keys.index(2)), as_left_side(own_grads, values.index(2))

    total = zero_tile(DIM)
    stage, previous, phase = 0, 0, 0
    slopes = as_operand(zero_tile(TILE), keys.index(0))
    for tile in range(plan.tiles):
        mbarrier.wait(loaded.index(stage), phase)
        scores, products = start_scores(queries, keys.index(stage)), start_scores(g, values.index(stage))
        # A step late, so that it runs beside the exponentials. The first adds zero.
        pending = warpgroup_mma(slopes, keys.index(previous), total, is_async=True)
        weights = gl.exp2(warpgroup_mma_wait(2, deps=[scores]) * (DIM**-0.5 * LOG2E) - lse)
        if tile >= plan.gapless:
            weights = fill_gaps(weights, plan, tile, 0.0)
        next_slopes = weights * (warpgroup_mma_wait(1, deps=[products]) - delta)
        total, slopes = warpgroup_mma_wait(0, deps=[pending, slopes])
        slopes = as_operand(next_slopes, keys.index(stage))
        fetch(sources, (keys, values), loaded, gl.where(tile == 0, 2, previous), place, plan, tile + 2, entry)
        entry = first_entry(plan, tile + 3)
        stage, previous, phase = gl.where(stage == 2, 0, stage + 1), stage, gl.where(stage == 2, phase ^ 1, phase)
    if plan.tiles > 0:
        total = warpgroup_mma(slopes, keys.index(previous), total)
    retire(loaded)
    _store(dq, place, total * DIM**-0.5, used, DIM)


@gluon.jit
def _along_columns(x: tensor) -> tensor:
    return gl.convert_layout(x, gl.SliceLayout(0, SCORES), assert_trivial=True)[None, :]


@gluon.jit
def key_gradients(
    k: Rows, v: Rows, sources: gl.tuple, statistics: PairSource, dk: Gradient, dv: Gradient,
    place: Place, plan: Plan, size: tensor, DIM: constexpr,
) -> None:  # fmt: skip
    """A warpgroup has one tile of keys and of values in shared memory, and two stages.

    Scores are transposed, so a key's padding stays in its own row until it is cleared.
    """
    own, queries, grads, loaded = (
        new_stages(k, 2, DIM),
        new_stages(k, 2, DIM),
        new_stages(k, 2, DIM),
        new_barriers(2, 1),
    )
    pairs = new_pair_stages(2)
    pair_source = (statistics, pairs)
    keys, values = load_own(k, place, DIM), load_own(v, place, DIM)
    fence_async_shared()
    fetch(sources, (queries, grads), loaded, 0, place, plan, 0, first_entry(plan, 0), pair_source)
    entry = first_entry(plan, 1)
    own.index(0).store(keys)
    own.index(1).store(values)
    fence_async_shared()
    sync_warps()  # a warp's products read rows that others stored

    key_total, value_total = zero_tile(DIM), zero_tile(DIM)
    for tile in range(plan.tiles):
        stage = tile & 1
        mbarrier.wait(loaded.index(stage), tile >> 1 & 1)
        # Or these wgmma descriptors would be hoisted into registers, of which none is spare.
        scores = start_scores(own.index(opaque(0)), queries.index(stage))
        products = start_scores(own.index(opaque(1)), grads.index(stage))
        fetch(sources, (queries, grads), loaded, stage ^ 1, place, plan, tile + 1, entry, pair_source)
        entry = first_entry(plan, tile + 2)
        lse, delta = gl.split(pairs.index(stage).load(_PAIRS).reshape([TILE, 2]))
        exponentials = gl.exp2(warpgroup_mma_wait(1, deps=[scores]) * (DIM**-0.5 * LOG2E) - _along_columns(lse))
        weights = as_operand(exponentials, grads.index(stage))
        differences = warpgroup_mma_wait(0, deps=[products]) - _along_columns(delta)
        slopes = as_operand(exponentials * differences, queries.index(stage))
        pending_values = warpgroup_mma(weights, grads.index(stage), value_total, is_async=True)
        pending_keys = warpgroup_mma(slopes, queries.index(stage), key_total, is_async=True)
        value_total, key_total, weights, slopes = warpgroup_mma_wait(
            0, deps=[pending_values, pending_keys, weights, slopes]
        )
    retire(loaded)
    _store(dk, place, key_total * DIM**-0.5, size, DIM)
    _store(dv, place, value_total, size, DIM)
