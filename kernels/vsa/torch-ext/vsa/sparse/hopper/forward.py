"""Attention. A warpgroup has one query tile, and two stages each of keys and values."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..._runtime.ring import new_barriers
from ...rows import Rows
from ..plans import TILE, Plan, Slab, open_plan
from ..tiles import LOG2E, Outputs, Place, locate, store_outputs
from .fetch import Described, Source, fetch, first_entry, new_stages, retire, source_of
from .products import (
    SCORES,
    along_rows,
    as_left_side,
    as_operand,
    coordinates,
    fill_gaps,
    load_own,
    memory_layout,
    start_scores,
    zero_tile,
)

# Sums below this leave float32 room for values of up to 2**47.
_LARGEST_SUM = constexpr(2.0**80)


@gluon.jit
def _thread_sums(weights: tensor) -> tensor:
    """Four partial sums for each row, which take no shuffle."""
    return gl.sum(gl.sum(weights.reshape([TILE, 8, 4, 2]), 3), 1)


@gluon.jit
def _sweep(q: Rows, k: Source, v: Source, place: Place, plan: Plan, DIM: constexpr, RESCALES: constexpr) -> Any:
    """The unnormalised output, the sums of the weights, and the shift of their exponents.

    Unless it RESCALES, the shift stays at the first tile's largest score. bfloat16 has float32's range, so
    weights far above 1 lose nothing.
    """
    SCALE: constexpr = DIM**-0.5 * LOG2E
    keys, values = new_stages(q, 2, DIM), new_stages(q, 2, DIM)
    keys_loaded, values_loaded = new_barriers(2, 1), new_barriers(2, 1)
    fence_async_shared()
    own = load_own(q, place, DIM)
    entry = first_entry(plan, 0)
    fetch((k,), (keys,), keys_loaded, 0, place, plan, 0, entry)
    fetch((v,), (values,), values_loaded, 0, place, plan, 0, entry)
    entry = first_entry(plan, 1)
    fetch((k,), (keys,), keys_loaded, 1, place, plan, 1, entry)
    queries = as_left_side(own, values.index(1))

    shift = gl.full([TILE], float("-inf"), gl.float32, gl.SliceLayout(1, SCORES))
    sums, out = _thread_sums(zero_tile(TILE)), zero_tile(DIM)
    for tile in range(plan.tiles):
        stage, phase = tile & 1, tile >> 1 & 1
        mbarrier.wait(keys_loaded.index(stage), phase)
        pending = start_scores(queries, keys.index(stage))
        fetch((v,), (values,), values_loaded, stage ^ 1, place, plan, tile + 1, entry)
        entry = first_entry(plan, tile + 2)
        scores = warpgroup_mma_wait(0, deps=[pending])
        if tile >= plan.gapless:
            scores = fill_gaps(scores, plan, tile, float("-inf"))
        if RESCALES:
            top = gl.maximum(shift, gl.max(scores, 1) * SCALE)
            decay, shift = gl.exp2(shift - top), top
            sums *= along_rows(decay, sums)
            out *= along_rows(decay, out)
        elif tile == 0:
            shift = gl.max(scores, 1) * SCALE
        exponentials = gl.exp2(scores * SCALE - shift[:, None])
        sums += _thread_sums(exponentials)
        weights = as_operand(exponentials, values.index(stage))
        mbarrier.wait(values_loaded.index(stage), phase)
        pending_out = warpgroup_mma(weights, values.index(stage), out, is_async=True)
        fetch((k,), (keys,), keys_loaded, stage, place, plan, tile + 2, entry)
        out, weights = warpgroup_mma_wait(0, deps=[pending_out, weights])
    retire(keys_loaded)
    retire(values_loaded)
    return out, gl.convert_layout(gl.sum(sums, 1), shift.type.layout, assert_trivial=True), shift


@gluon.jit
def attend_tile(
    slab: Slab,
    q: Rows,
    k: Described,
    v: Described,
    outputs: Outputs,
    DIM: constexpr,
) -> None:
    IS_HALF: constexpr = q.data.dtype.element_ty == gl.float16
    place = locate(gl.program_id(0), slab.first, slab.extent)
    keys, values = source_of(k, place, DIM), source_of(v, place, DIM)
    plan = open_plan(slab.plans, place.plan, True)
    out, total, shift = _sweep(q, keys, values, place, plan, DIM, IS_HALF)
    if not IS_HALF:
        if gl.max(total, 0) > _LARGEST_SUM:  # a later score was about 55 above the first tile's
            out, total, shift = _sweep(q, keys, values, place, plan, DIM, True)
    rows = place.number.to(gl.int64) * TILE + gl.arange(0, TILE, shift.type.layout)
    gl.store(outputs.lse + rows, shift + gl.log2(total))
    out *= along_rows(gl.where(total == 0, 0.0, 1 / total), out)
    row, channel = coordinates(DIM)
    store_outputs(outputs, place, row, channel, gl.convert_layout(out, memory_layout(DIM)), DIM)
