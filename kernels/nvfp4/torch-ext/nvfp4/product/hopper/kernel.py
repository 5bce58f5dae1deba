"""The persistent product. It computes `weights @ x.T`, since only a product's left side can come from registers.

One role loads the packed weights, and one the activations. Two warpgroups each decode and multiply 64 lines of weights:
half of a tile's 128 columns or, in a tile of 64, their own part of the depth, which is every other span.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..buffers import address_in
from ..results import Output
from ..widen import STEP, STEPS_IN_A_SPAN
from .descriptors import prefetch_descriptors
from .epilogue import finish_storing, new_staging, store, store_transposed, terms_of
from .fragments import LINES, Span, open_span, take_step
from .jobs import Job, Work, job_of
from .loaders import KERNEL, load_activations, load_weights
from .odd_rows import OddRows, copy_odd_rows
from .products import await_earlier_steps, await_sums, new_sums, start_step
from .protocol import (
    ACTIVATIONS,
    COPYING_WARPS,
    WEIGHTS,
    Item,
    Stages,
    first_item,
    following,
    new_stages,
    receive,
    release,
    warp_number,
)
from .splits import store_partial

MOST_ROWS_READING_AHEAD = 256


@gluon.jit
def _await_span(stages: Stages, item: Item, job: Job, first: tensor) -> None:
    """After a job's last span, whatever the next stage holds is decoded and dropped."""
    if first < job.last:
        receive(stages, WEIGHTS, item)


@gluon.jit
def _leave(stages: Stages, item: Item, TILE: constexpr) -> Item:
    release(stages, WEIGHTS, item)
    return following(WEIGHTS, item, TILE)


@gluon.jit
def _open(stages: Stages, item: Item, job: Job, first: tensor, FORM: constexpr) -> Span:
    codes, scales = stages.codes.index(item.stage), stages.scales.index(item.stage)
    return open_span(codes, scales, job.column, (job.last - first) >> 4, stages.x.dtype, FORM)


@gluon.jit
def _take(stages: Stages, item: Item, span: Span, STEP_OF_SPAN: constexpr, FORM: constexpr) -> tuple[gl.tuple, Span]:
    return take_step(stages.codes.index(item.stage), span, STEP_OF_SPAN, stages.x.dtype, FORM)


@gluon.jit
def sums_of_job(
    stages: Stages, job: Job, items: gl.tuple, ROWS: constexpr, TILE: constexpr, FORM: constexpr
) -> tuple[gl.tuple, Item, Item]:
    """Of the tile's first ROWS. `items` are the next of the weights and of the activations."""
    weight_item, x_item = items
    PARTS: constexpr = LINES // TILE.columns
    PANEL: constexpr = 2 * TILE.rows * STEP // 16  # as products count addresses
    panels = address_in(stages, stages.x) >> 4 & 0x3FFF
    if PARTS > 1:
        panels += (warp_number() >> 2) * (TILE.steps * PANEL)
    sums = new_sums(ROWS)
    receive(stages, WEIGHTS, weight_item)
    weights, span = _take(stages, weight_item, _open(stages, weight_item, job, job.first, FORM), 0, FORM)
    for first in range(job.first, job.last, TILE.depth):
        for step in gl.static_range(STEPS_IN_A_SPAN):
            if FORM.reads_ahead and step == STEPS_IN_A_SPAN - 2:  # here, so that no branch parts the next two steps
                _await_span(stages, following(WEIGHTS, weight_item, TILE), job, first + TILE.depth)
            if step % TILE.steps == 0:
                if step > 0:
                    previous, x_item = x_item, following(ACTIVATIONS, x_item, TILE)
                receive(stages, ACTIVATIONS, x_item)
            x = panels + (x_item.stage * (PARTS * TILE.steps) + step % TILE.steps) * PANEL
            sums = start_step(weights, x, sums, stages.x.dtype)
            if not FORM.reads_ahead and step == STEPS_IN_A_SPAN - 1:
                weight_item = _leave(stages, weight_item, TILE)
                _await_span(stages, weight_item, job, first + TILE.depth)
                span = _open(stages, weight_item, job, first + TILE.depth, FORM)
            # This step's products run while the next one's weights are decoded.
            await_earlier_steps()
            if step % TILE.steps == 0 and step > 0:
                release(stages, ACTIVATIONS, previous)
            weights, span = _take(stages, weight_item, span, (step + 1) % STEPS_IN_A_SPAN, FORM)
            if FORM.reads_ahead and step == STEPS_IN_A_SPAN - 2:
                weight_item = _leave(stages, weight_item, TILE)
                span = _open(stages, weight_item, job, first + TILE.depth, FORM)
        # ptxas serialises all products if one that reads registers is still running when the loop repeats.
        sums = await_sums(sums)
        release(stages, ACTIVATIONS, x_item)
        x_item = following(ACTIVATIONS, x_item, TILE)
    return sums, weight_item, x_item


@gluon.jit
def _multiply(
    work: Work,
    stages: Stages,
    output: Output,
    transposed: tensor_descriptor,
    partials: tensor,
    TILE: constexpr,
    FORM: constexpr,
) -> None:
    weight_item, x_item = first_item(), first_item()
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = job_of(work, number, TILE)
        terms = terms_of(job, output, TILE)
        sums, weight_item, x_item = sums_of_job(stages, job, (weight_item, x_item), TILE.rows, TILE, FORM)
        if TILE.columns == LINES and job.partial >= 0:
            store_partial(sums, job, partials, output.rows)
        elif transposed is None:
            store(sums, terms, job, output, stages.staging, TILE)
        else:
            store_transposed(sums, terms, job, transposed, stages.staging)
    if transposed is not None:
        finish_storing()


@gluon.jit(do_not_specialize=["odd_rows", "work"])
def multiply_tiles(
    codes: tensor_descriptor,
    scales: tensor_descriptor,
    x: tensor_descriptor,
    transposed: tensor_descriptor,
    odd_rows: OddRows,
    output: Output,
    partials: tensor,
    work: Work,
    TILE: constexpr,
    FORM: constexpr,
) -> None:
    """Given `transposed`, TMA stores the result's transpose there instead."""
    prefetch_descriptors(transposed, KERNEL)
    stages = new_stages(x, scales, new_staging(output, transposed, TILE), TILE, FORM.is_parted)
    if odd_rows is None:
        gl.warp_specialize(
            [
                (_multiply, (work, stages, output, transposed, partials, TILE, FORM)),
                (load_weights, (work, scales, stages, TILE, FORM)),
                (load_activations, (work, x, stages, TILE, FORM)),
            ],
            [1, 1],
            [24, 24],
        )
    else:
        gl.warp_specialize(
            [
                (_multiply, (work, stages, output, transposed, partials, TILE, FORM)),
                (load_weights, (work, scales, stages, TILE, FORM)),
                (load_activations, (work, x, stages, TILE, FORM)),
                (copy_odd_rows, (work, odd_rows, stages, TILE)),
            ],
            [1, 1, COPYING_WARPS],
            [32, 32, 32],
        )
    stages.x._keep_alive()  # only PTX uses it
