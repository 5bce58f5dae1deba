"""The two roles that fill the stages by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.gluon import start_bulk_load
from ..buffers import address_in
from ..widen import SPAN, STEP
from .descriptors import start_loading_activations, start_loading_codes
from .fragments import LINES
from .jobs import Work, job_of
from .protocol import (
    ACTIVATIONS,
    LINE_BYTES,
    WEIGHTS,
    Stages,
    address_of_line,
    claim_activations,
    claim_weights,
    filled_address,
    first_item,
    follow_earlier_launch,
    following,
    hold_back,
)

KERNEL = constexpr("multiply_tiles")


@gluon.jit
def load_weights(work: Work, scales: tensor_descriptor, stages: Stages, TILE: constexpr, FORM: constexpr) -> None:
    GAP: constexpr = 2 if FORM.is_parted else 1  # between the rows of codes that TMA loads
    item = first_item()
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = job_of(work, number, TILE)
        for first in range(job.first, job.last, TILE.depth):
            filled = claim_weights(stages, item, 4 * scales.block_type.numel + LINES // GAP * LINE_BYTES)
            for part in gl.static_range(LINES // TILE.columns):
                place, word = address_of_line(stages, item, part * TILE.columns // GAP), (first + part * SPAN) // 8
                barrier = filled_address(stages, WEIGHTS, item)
                start_loading_codes(place, job.column // GAP, word, barrier, work.row_tiles == 1, KERNEL)
            start_bulk_load(scales, [job.column // 128, first // STEP, 0], filled, stages.scales.index(item.stage))
            if not FORM.is_arranged:
                hold_back(stages, WEIGHTS, item, (number == gl.program_id(0)) & (first == job.first))
            item = following(WEIGHTS, item, TILE)


@gluon.jit
def load_activations(work: Work, x: tensor_descriptor, stages: Stages, TILE: constexpr, FORM: constexpr) -> None:
    """A stage has a panel of [rows, 64] for each step of each part, in as many of TMA's boxes as that takes.

    TMA is slow to fill rows past the end with zeros, and any values will do there. So the last box that is needed moves
    back over the one before it, and writes the same values there.
    """
    ROWS: constexpr = TILE.rows
    BOX: constexpr = x.block_type.shape[0]
    PANELS: constexpr = LINES // TILE.columns * TILE.steps
    ROW_BYTES: constexpr = 2 * STEP
    item = first_item()
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = job_of(work, number, TILE)
        rows = gl.maximum(gl.minimum(x.shape[0] - job.row + 7 & -8, ROWS), BOX)
        follow_earlier_launch()
        for first in range(job.first, job.last, TILE.depth):
            for within in range(0, SPAN, TILE.steps * STEP):
                barrier = claim_activations(stages, item, (rows + BOX - 1 & -BOX) * (PANELS * ROW_BYTES))
                for panel in gl.static_range(PANELS):
                    column = first + within + panel // TILE.steps * SPAN + panel % TILE.steps * STEP
                    place = address_in(stages, stages.x) + (item.stage * PANELS + panel) * (ROWS * ROW_BYTES)
                    for start in gl.static_range(0, ROWS, BOX):
                        row = gl.minimum(start, rows - BOX)
                        target = place + row * ROW_BYTES
                        start_loading_activations(target, job.row + row, column, barrier, start < rows, KERNEL)
                if not FORM.is_arranged:
                    is_first = (number == gl.program_id(0)) & (first == job.first)
                    hold_back(stages, ACTIVATIONS, item, is_first & (within == (STEP if TILE.steps == 1 else 0)))
                item = following(ACTIVATIONS, item, TILE)
