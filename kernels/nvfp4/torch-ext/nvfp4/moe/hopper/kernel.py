"""The dense product's persistent kernel, over the tiles of all experts.

| Launch | Waits for the one before to end | Lets the next one start |
|---|---|---|
| The first product | As it starts, since that one lists the tiles | Then |
| The second | Only in the activations' loader, so its weights are already on their way | Then |
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime import Strided
from ..._runtime.ptx import run, uniform
from ...product.hopper import fragments
from ...product.hopper.descriptors import prefetch_descriptors
from ...product.hopper.fragments import LINES
from ...product.hopper.jobs import Job
from ...product.hopper.kernel import MOST_ROWS_READING_AHEAD, sums_of_job
from ...product.hopper.odd_rows import OddRows
from ...product.hopper.protocol import COPYING_WARPS, Stages, first_item, new_stages
from ...product.widen import MISSING_FACTOR
from ..ending import load_alpha
from ..layer import Weights
from ..sorting import Order
from .epilogue import finished, lines, new_staging, store_directly, store_in_strips
from .jobs import column_tile, first_group, jobs_of, next_group
from .loaders import KERNEL, copy_odd_rows, load_activations, load_weights


@gluon.constexpr_function
def _reading(height: int, is_short: bool, activation: str | None, is_parted: bool) -> fragments.Form:
    is_arranged = is_short or activation is not None
    return fragments.Form(is_arranged, is_parted, not is_short and height <= MOST_ROWS_READING_AHEAD)


@gluon.constexpr_function
def _height(heights: tuple[int, ...], number: int) -> int:
    return heights[number] if number >= 0 else 0


@gluon.jit
def _multiply(
    order: Order,
    weights: Weights,
    out: Strided,
    stages: Stages,
    TILE: constexpr,
    HEIGHTS: constexpr,
    ENDING: constexpr,
    IS_PARTED: constexpr,
) -> None:
    IS_SHORT: constexpr = TILE.staging == 0
    jobs, weight_item, x_item = jobs_of(order, weights.columns), first_item(), first_item()
    coming = first_group(jobs)
    for number in range(gl.program_id(0), jobs.count, gl.num_programs(0)):
        group, coming, first = coming, next_group(jobs, number), column_tile(jobs, number) * LINES
        job, rows = Job(group.row, first, gl.to_tensor(0), weights.depth, gl.to_tensor(-1)), uniform(group.rows)
        alpha = load_alpha(weights, group.expert, lines(), ENDING)
        for i in gl.static_range(len(HEIGHTS)):
            if (rows > _height(HEIGHTS, i - 1)) & (rows <= _height(HEIGHTS, i)):
                sums, weight_item, x_item = sums_of_job(
                    stages,
                    job,
                    (weight_item, x_item),
                    _height(HEIGHTS, i),
                    TILE,
                    _reading(_height(HEIGHTS, i), IS_SHORT, ENDING.activation, IS_PARTED),
                )
                values = finished(sums, alpha * MISSING_FACTOR, weights.limit, ENDING)
                if IS_SHORT:
                    store_directly(values, out, group, first, weights, ENDING)
                else:
                    store_in_strips(values, out, group, first, weights, stages.staging, ENDING)


@gluon.jit(do_not_specialize=["odd_rows"])
def multiply_groups(
    codes: tensor_descriptor,
    scales: tensor_descriptor,
    x: tensor_descriptor,
    odd_rows: OddRows,
    order: Order,
    weights: Weights,
    out: Strided,
    TILE: constexpr,
    HEIGHTS: constexpr,
    ENDING: constexpr,
) -> None:
    BOX: constexpr = x.block_type.shape[0]
    IS_PARTED: constexpr = odd_rows is not None
    GAP: constexpr = 2 if IS_PARTED else 1
    prefetch_descriptors(None, KERNEL)
    stages = new_stages(x, scales, new_staging(out, TILE, ENDING), TILE, IS_PARTED)
    if ENDING.activation is not None:
        run("griddepcontrol.wait;", "=r,~{memory}", ())
    if odd_rows is None:
        gl.warp_specialize(
            [
                (_multiply, (order, weights, out, stages, TILE, HEIGHTS, ENDING, IS_PARTED)),
                (load_weights, (order, weights.columns, weights.depth, scales, stages, TILE, GAP)),
                (load_activations, (order, weights.columns, weights.depth, stages, TILE, BOX)),
            ],
            [1, 1],
            [32, 32],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (order, weights, out, stages, TILE, HEIGHTS, ENDING, IS_PARTED)),
                (load_weights, (order, weights.columns, weights.depth, scales, stages, TILE, GAP)),
                (load_activations, (order, weights.columns, weights.depth, stages, TILE, BOX)),
                (copy_odd_rows, (order, weights.columns, weights.depth, odd_rows, stages, TILE)),
            ],
            [1, 1, COPYING_WARPS],
            [32, 32, 32],
        )
    stages.x._keep_alive()  # only PTX uses it
