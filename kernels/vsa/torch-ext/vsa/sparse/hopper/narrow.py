"""The gradients of a tile in which only the first ROWS rows count.

A product's left side always has 64 rows, but its right side may be narrower. So here the program's own rows are
the columns of every product, and the gradients are summed transposed. Padding stays in its own column until it
is cleared.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..._runtime.gluon import sync_warps
from ..._runtime.ring import new_barriers
from ...rows import Rows
from ..plans import TILE, Plan, rows_in_tile
from ..tiles import LOG2E, Gradient, Place, load_statistics, store_gradient
from .fetch import PairSource, fetch, first_entry, new_pair_stages, new_stages, retire, tile_layout, width_of
from .products import along_rows, coordinates, load_own, memory_layout, product_layout

# A tile's 64 pairs of statistics, each in the threads that hold its row of the scores.
_PAIRS = constexpr(gl.DistributedLinearLayout([[1], [16]], [[0], [0], [2], [4], [8]], [[32], [64]], [], [128]))


@gluon.jit
def _own(x: Rows, place: Place, ROWS: constexpr, DIM: constexpr) -> shared_memory_descriptor:
    """Transposed, as the right side of the scores."""
    rows = load_own(x, place, DIM, ROWS)
    return gl.allocate_shared_memory(rows.dtype, rows.shape, tile_layout(2), rows).permute((1, 0))


@gluon.jit
def _new_weights(like: Rows, ROWS: constexpr) -> shared_memory_descriptor:
    """A right side cannot be in registers."""
    return gl.allocate_shared_memory(like.data.dtype.element_ty, [ROWS, TILE], tile_layout(2)).permute((1, 0))


@gluon.jit
def _zeros(HEIGHT: constexpr, ROWS: constexpr) -> tensor:
    return gl.zeros([HEIGHT, ROWS], gl.float32, product_layout(ROWS))


@gluon.jit
def _start_scores(left: shared_memory_descriptor, own: shared_memory_descriptor) -> Any:
    return warpgroup_mma(left, own, _zeros(TILE, own.shape[1]), use_acc=False, is_async=True)


@gluon.jit
def _store(gradient: Gradient, place: Place, total: tensor, size: tensor, DIM: constexpr) -> None:
    """All of the tile: its padding gets the pooled gradient too."""
    ROWS: constexpr = total.shape[1]
    row, channel = coordinates(DIM, ROWS)
    total = gl.convert_layout(total.permute(1, 0), memory_layout(DIM))
    for first in range(0, TILE, ROWS):
        store_gradient(gradient, place, first + row, channel, gl.where(first + row < size, total, 0.0), DIM)


@gluon.jit
def query_gradient(
    q: Rows, grad: Rows, sources: gl.tuple, statistics: tensor, dq: Gradient,
    place: Place, plan: Plan, used: tensor, DIM: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    LAYOUT: constexpr = product_layout(ROWS)
    keys, values, loaded = new_stages(q, 2, DIM), new_stages(q, 2, DIM), new_barriers(2, 1)
    fence_async_shared()
    fetch(sources, (keys, values), loaded, 0, place, plan, 0, first_entry(plan, 0))
    entry = first_entry(plan, 1)
    queries, g, slopes = _own(q, place, ROWS, DIM), _own(grad, place, ROWS, DIM), _new_weights(q, ROWS)
    lse, delta = load_statistics(statistics, place, gl.arange(0, ROWS, gl.SliceLayout(0, LAYOUT))[None, :])
    fence_async_shared()
    sync_warps()  # a warp's products read rows that others stored

    total = _zeros(width_of(DIM), ROWS)
    for tile in range(plan.tiles):
        stage = tile & 1
        mbarrier.wait(loaded.index(stage), tile >> 1 & 1)
        scores, products = _start_scores(keys.index(stage), queries), _start_scores(values.index(stage), g)
        fetch(sources, (keys, values), loaded, stage ^ 1, place, plan, tile + 1, entry)
        entry = first_entry(plan, tile + 2)
        _, real = rows_in_tile(plan, tile, gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT))[:, None])
        weights = gl.where(real, gl.exp2(warpgroup_mma_wait(1, deps=[scores]) * (DIM**-0.5 * LOG2E) - lse), 0.0)
        differences = warpgroup_mma_wait(0, deps=[products]) - delta
        sync_warps()  # every warp has finished with the last slopes
        slopes.store((weights * differences).to(slopes.dtype))
        fence_async_shared()
        sync_warps()  # each warp's products read all of them
        pending = warpgroup_mma(keys.index(stage).permute((1, 0)), slopes, total, is_async=True)
        total = warpgroup_mma_wait(0, deps=[pending])
    retire(loaded)
    _store(dq, place, total * DIM**-0.5, used, DIM)


@gluon.jit
def key_gradients(
    k: Rows, v: Rows, sources: gl.tuple, statistics: PairSource, dk: Gradient, dv: Gradient,
    place: Place, plan: Plan, size: tensor, DIM: constexpr, ROWS: constexpr,
) -> None:  # fmt: skip
    queries, grads, loaded = new_stages(k, 2, DIM), new_stages(k, 2, DIM), new_barriers(2, 1)
    pairs = new_pair_stages(2)
    pair_source = (statistics, pairs)
    fence_async_shared()
    fetch(sources, (queries, grads), loaded, 0, place, plan, 0, first_entry(plan, 0), pair_source)
    entry = first_entry(plan, 1)
    keys, values = _own(k, place, ROWS, DIM), _own(v, place, ROWS, DIM)
    weights, slopes = _new_weights(k, ROWS), _new_weights(k, ROWS)
    fence_async_shared()
    sync_warps()  # a warp's products read rows that others stored

    key_total, value_total = _zeros(width_of(DIM), ROWS), _zeros(width_of(DIM), ROWS)
    for tile in range(plan.tiles):
        stage = tile & 1
        mbarrier.wait(loaded.index(stage), tile >> 1 & 1)
        scores, products = _start_scores(queries.index(stage), keys), _start_scores(grads.index(stage), values)
        fetch(sources, (queries, grads), loaded, stage ^ 1, place, plan, tile + 1, entry, pair_source)
        entry = first_entry(plan, tile + 2)
        lse, delta = gl.split(pairs.index(stage).load(_PAIRS).reshape([TILE, 2]))
        scores = warpgroup_mma_wait(1, deps=[scores])
        exponentials = gl.exp2(scores * (DIM**-0.5 * LOG2E) - along_rows(lse, scores))
        differences = warpgroup_mma_wait(0, deps=[products]) - along_rows(delta, scores)
        sync_warps()  # every warp has finished with the last weights and slopes
        weights.store(exponentials.to(weights.dtype))
        slopes.store((exponentials * differences).to(slopes.dtype))
        fence_async_shared()
        sync_warps()  # each warp's products read all of them
        pending_values = warpgroup_mma(grads.index(stage).permute((1, 0)), weights, value_total, is_async=True)
        pending_keys = warpgroup_mma(queries.index(stage).permute((1, 0)), slopes, key_total, is_async=True)
        value_total, key_total = warpgroup_mma_wait(0, deps=[pending_values, pending_keys])
    retire(loaded)
    _store(dk, place, key_total * DIM**-0.5, size, DIM)
    _store(dv, place, value_total, size, DIM)
