"""The two roles that fill the stages by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.gluon import start_bulk_load
from .descriptors import start_loading_codes
from .fragments import LINES
from .jobs import Work, job_of
from .protocol import (
    ACTIVATIONS,
    LINE_BYTES,
    WEIGHTS,
    Stages,
    address_of_line,
    claim,
    filled_address,
    first_item,
    follow_earlier_launch,
    following,
)
from .widen import SPAN, STEP


@gluon.jit
def load_weights(work: Work, scales: tensor_descriptor, stages: Stages, TILE: constexpr, FORM: constexpr) -> None:
    GAP: constexpr = 2 if FORM.is_parted else 1  # between the rows of codes that TMA loads
    item = first_item()
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = job_of(work, number, TILE)
        for first in range(job.first, job.last, TILE.depth):
            filled = claim(stages, WEIGHTS, item, 4 * scales.block_type.numel + LINES // GAP * LINE_BYTES)
            for part in gl.static_range(LINES // TILE.columns):
                place, word = address_of_line(stages, item, part * TILE.columns // GAP), (first + part * SPAN) // 8
                barrier = filled_address(stages, WEIGHTS, item)
                start_loading_codes(place, job.column // GAP, word, barrier, work.row_tiles == 1)
            start_bulk_load(scales, [job.column // 128, first // STEP, 0], filled, stages.scales.index(item.stage))
            item = following(WEIGHTS, item, TILE)


@gluon.jit
def load_activations(work: Work, x: tensor_descriptor, stages: Stages, TILE: constexpr) -> None:
    """A stage has a panel of [rows, 64] for each step of each part, in as many of TMA's boxes as that takes."""
    ROWS: constexpr = TILE.rows
    BOX: constexpr = x.block_type.shape[0]
    PANELS: constexpr = LINES // TILE.columns * TILE.steps
    item = first_item()
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = job_of(work, number, TILE)
        follow_earlier_launch()
        for first in range(job.first, job.last, TILE.depth):
            for within in range(0, SPAN, TILE.steps * STEP):
                filled = claim(stages, ACTIVATIONS, item, 2 * PANELS * ROWS * STEP)
                for panel in gl.static_range(PANELS):
                    column = first + within + panel // TILE.steps * SPAN + panel % TILE.steps * STEP
                    for row in gl.static_range(0, ROWS, BOX):
                        box = stages.x.index(item.stage * (PANELS * ROWS // BOX) + (panel * ROWS + row) // BOX)
                        # TMA is slow to fill rows past the end with zeros, and any values will do there.
                        start = gl.where(job.row + row < x.shape[0], job.row + row, 0)
                        start_bulk_load(x, [start, column], filled, box)
                item = following(ACTIVATIONS, item, TILE)
