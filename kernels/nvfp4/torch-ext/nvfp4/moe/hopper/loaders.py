"""The roles that fill the dense product's stages, by its protocol, for each job's expert and rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.gluon import start_bulk_load
from ...product.buffers import address_in
from ...product.hopper.descriptors import start_loading_activations, start_loading_codes
from ...product.hopper.fragments import LINES
from ...product.hopper.jobs import Job
from ...product.hopper.odd_rows import OddRows, copy_rows_of_job
from ...product.hopper.protocol import (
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
)
from ...product.widen import SPAN, STEP
from ..sorting import Order
from .jobs import column_tile, first_group, jobs_of, next_group

KERNEL = constexpr("multiply_groups")


@gluon.jit
def load_weights(
    order: Order,
    columns: tensor,
    depth: tensor,
    scales: tensor_descriptor,
    stages: Stages,
    TILE: constexpr,
    GAP: constexpr,
) -> None:
    """An expert's last columns may run on into the next expert's, whose results are dropped.

    TMA loads one of every GAP rows of codes.
    """
    jobs, item = jobs_of(order, columns), first_item()
    coming = first_group(jobs)
    for number in range(gl.program_id(0), jobs.count, gl.num_programs(0)):
        group, coming, tile = coming, next_group(jobs, number), column_tile(jobs, number)
        line, scale_tile = group.expert * columns + tile * LINES, group.expert * jobs.across.to(gl.int32) + tile
        for first in range(0, depth, SPAN):
            filled = claim_weights(stages, item, 4 * scales.block_type.numel + LINES // GAP * LINE_BYTES)
            place, barrier = address_of_line(stages, item, 0), filled_address(stages, WEIGHTS, item)
            start_loading_codes(place, line // GAP, first // 8, barrier, group.is_alone, KERNEL)
            start_bulk_load(scales, [scale_tile, first // STEP, 0], filled, stages.scales.index(item.stage))
            item = following(WEIGHTS, item, TILE)


@gluon.jit
def copy_odd_rows(order: Order, columns: tensor, depth: tensor, rows: OddRows, stages: Stages, TILE: constexpr) -> None:
    jobs, item = jobs_of(order, columns), first_item()
    coming = first_group(jobs)
    for number in range(gl.program_id(0), jobs.count, gl.num_programs(0)):
        group, coming = coming, next_group(jobs, number)
        line = group.expert * columns + column_tile(jobs, number) * LINES
        item = copy_rows_of_job(
            Job(group.row, line, gl.to_tensor(0), depth, gl.to_tensor(-1)), rows, stages, item, TILE
        )


@gluon.jit
def load_activations(
    order: Order, columns: tensor, depth: tensor, stages: Stages, TILE: constexpr, BOX: constexpr
) -> None:
    """Only the boxes that hold some of a job's rows. Whatever else a stage holds reaches no stored result."""
    ROW_BYTES: constexpr = 2 * STEP
    PANEL_BYTES: constexpr = TILE.rows * ROW_BYTES
    jobs, item = jobs_of(order, columns), first_item()
    coming = first_group(jobs)
    follow_earlier_launch()
    for number in range(gl.program_id(0), jobs.count, gl.num_programs(0)):
        group, coming = coming, next_group(jobs, number)
        for first in range(0, gl.cdiv(depth, SPAN) * SPAN, TILE.steps * STEP):
            barrier = claim_activations(stages, item, (group.rows + BOX - 1 & -BOX) * (TILE.steps * ROW_BYTES))
            for row in range(0, group.rows, BOX):
                place = address_in(stages, stages.x) + item.stage * (TILE.steps * PANEL_BYTES) + row * ROW_BYTES
                for panel in gl.static_range(constexpr(TILE.steps)):
                    target, column = place + panel * PANEL_BYTES, first + panel * STEP
                    start_loading_activations(target, group.row + row, column, barrier, gl.to_tensor(1), KERNEL)
            item = following(ACTIVATIONS, item, TILE)
