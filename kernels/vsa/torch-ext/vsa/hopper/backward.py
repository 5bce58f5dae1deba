"""The gradients, in two kernels that each own what they write: there are no atomics, so runs repeat bitwise."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..shared.plan import TILE, Plans, open_plan, real_rows
from ..shared.strided import Strided
from ..shared.tiles import GRID_ARGUMENTS, LOG2E, Gradient, Place, load_statistics, locate, store_gradient
from .compat import sync_warps
from .fetch import fetch, first_entry, new_barriers, new_stages, retire, source_of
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

STATISTICS = constexpr(gl.NVMMASharedLayout(0, 32, rank=1))
# A tile's 64 pairs of statistics, each in the threads that hold its column of the scores.
_PAIRS = constexpr(
    gl.DistributedLinearLayout([[1], [2], [16], [32], [64]], [[4], [8], [0], [0], [0]], [[0], [0]], [], [128])
)


@gluon.jit
def _store(gradient: Gradient, place: Place, total: tensor, size: tensor) -> None:
    DIM: constexpr = total.shape[1]
    row, channel = coordinates(DIM, memory_layout(DIM))
    total = gl.where(row < size, gl.convert_layout(total, memory_layout(DIM)), 0.0)
    store_gradient(gradient, place, row, channel, total, DIM)


@gluon.jit(do_not_specialize=GRID_ARGUMENTS)
def query_gradient(
    plans: Plans, first: tensor, heads: tensor, tiles: tensor, tiles_per_block: tensor,
    q: Strided, grad: Strided, k_descriptor: tensor_descriptor, k: Strided, v_descriptor: tensor_descriptor, v: Strided,
    statistics: tensor, used_rows: tensor, dq: Gradient, DIM: constexpr,
) -> None:  # fmt: skip
    """A warpgroup has one tile of queries and of their gradients, and three stages."""
    place = locate(gl.program_id(0), first, heads, tiles, tiles_per_block)
    used = gl.load(used_rows + place.number)
    plan = open_plan(plans, place.plan, used > 0)
    sources = (source_of(k_descriptor, k, place), source_of(v_descriptor, v, place))
    keys, values, loaded = new_stages(q, 3, DIM), new_stages(q, 3, DIM), new_barriers(3)
    fence_async_shared()
    own_queries, own_grads = load_own(q, place, DIM), load_own(grad, place, DIM)
    lse, delta = load_statistics(statistics, place, gl.arange(0, TILE, gl.SliceLayout(1, SCORES))[:, None])
    for tile in range(2):
        fetch(sources, (keys, values), loaded, tile, place, plan, tile, first_entry(plan, tile))
    entry = first_entry(plan, 2)
    queries, g = as_left_side(own_queries, keys.index(2)), as_left_side(own_grads, values.index(2))

    total = zero_tile(DIM)
    stage, previous, phase = 0, 2, 0
    for tile in range(plan.tiles):
        mbarrier.wait(loaded.index(stage), phase)
        scores, products = start_scores(queries, keys.index(stage)), start_scores(g, values.index(stage))
        weights = gl.exp2(warpgroup_mma_wait(1, deps=[scores]) * (DIM**-0.5 * LOG2E) - lse)
        if tile >= plan.gapless:
            weights = fill_gaps(weights, plan, tile, 0.0)
        slopes = as_operand(weights * (warpgroup_mma_wait(0, deps=[products]) - delta), keys.index(stage))
        pending = warpgroup_mma(slopes, keys.index(stage), total, is_async=True)
        fetch(sources, (keys, values), loaded, previous, place, plan, tile + 2, entry)
        entry = first_entry(plan, tile + 3)
        total, slopes = warpgroup_mma_wait(0, deps=[pending, slopes])
        stage, previous, phase = gl.where(stage == 2, 0, stage + 1), stage, gl.where(stage == 2, phase ^ 1, phase)
    retire(loaded)
    _store(dq, place, total * DIM**-0.5, used)


@gluon.jit
def _opaque(INDEX: constexpr) -> tensor:
    """Keeps the wgmma descriptors that depend on it from being hoisted into registers, of which none is spare."""
    return gl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [gl.to_tensor(INDEX)], gl.int32, False, 1)


@gluon.jit
def _along_columns(x: tensor) -> tensor:
    return gl.convert_layout(x, gl.SliceLayout(0, SCORES), assert_trivial=True)[None, :]


@gluon.jit(do_not_specialize=(*GRID_ARGUMENTS, "query_slots"), do_not_specialize_on_alignment=["sizes"])
def key_gradients(
    plans: Plans, first: tensor, heads: tensor, tiles: tensor, tiles_per_block: tensor,
    k: Strided, v: Strided, q_descriptor: tensor_descriptor, q: Strided, grad_descriptor: tensor_descriptor,
    grad: Strided, statistics_descriptor: tensor_descriptor, statistics: tensor, query_slots: tensor, sizes: tensor,
    dk: Gradient, dv: Gradient, DIM: constexpr,
) -> None:  # fmt: skip
    """A warpgroup has one tile of keys and of values in shared memory, and two stages.

    Scores are transposed, so a key's padding stays in its own row until it is cleared.
    """
    # A video's clipped blocks come last. Their means stand out, so they are selected most, and should start first.
    place = locate(gl.num_programs(0) - 1 - gl.program_id(0), first, heads, tiles, tiles_per_block)
    size = real_rows(sizes, place.tile, tiles_per_block)
    plan = open_plan(plans, place.plan, size > 0)
    own, queries, grads, loaded = new_stages(k, 2, DIM), new_stages(k, 2, DIM), new_stages(k, 2, DIM), new_barriers(2)
    pairs = gl.allocate_shared_memory(gl.float32, [2, 2 * TILE], STATISTICS)
    sources = (source_of(q_descriptor, q, place), source_of(grad_descriptor, grad, place))
    pair_source = (statistics_descriptor, statistics, 2 * (place.number // tiles) * query_slots, pairs)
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
        scores = start_scores(own.index(_opaque(0)), queries.index(stage))
        products = start_scores(own.index(_opaque(1)), grads.index(stage))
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
    _store(dk, place, key_total * DIM**-0.5, size)
    _store(dv, place, value_total, size)
