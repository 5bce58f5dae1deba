"""The persistent product. It computes `weights @ x.T`, since only a product's left side can come from registers.

Two warps load, one the packed weights and one the activations. Two warpgroups each decode and multiply 64 of a
tile's 128 weight rows, which are the result's columns.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.gluon import start_bulk_load
from ..._runtime.ring import claim, receive, release
from ..results import Target, finish
from ..schedule import steps_of_split, tile_in_bands
from .protocol import ActivationStages, WeightStages, follow_earlier_launch, new_stages
from .widen import MISSING_FACTOR, SPAN, STEP, STEPS_IN_A_SPAN, load_blocks, load_scales, widen

COLUMNS = constexpr(128)


class Work(NamedTuple):
    """A job is one split of one tile."""

    row_tiles: Any
    column_tiles: Any
    spans: Any
    splits: Any
    jobs: Any


class Output(NamedTuple):
    target: Target
    rows: Any
    columns: Any


class Job(NamedTuple):
    row_tile: Any
    column_tile: Any
    split: Any
    first_span: Any
    last_span: Any


@gluon.jit
def _job(work: Work, number: tensor) -> Job:
    row_tile, column_tile = tile_in_bands(number // work.splits, work.row_tiles, work.column_tiles)
    split = number % work.splits
    first_span, last_span = steps_of_split(split, work.splits, work.spans)
    return Job(row_tile, column_tile, split, first_span, last_span)


@gluon.jit
def _load_weights(work: Work, codes: tensor_descriptor, scales: tensor_descriptor, stages: WeightStages) -> None:
    item = 0
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = _job(work, number)
        for span in range(job.first_span, job.last_span):
            stage, barrier = claim(stages.ring, item, COLUMNS * (SPAN // 2 + SPAN // 16))
            start_bulk_load(codes, [job.column_tile * COLUMNS, span * (SPAN // 4)], barrier, stages.codes.index(stage))
            start_bulk_load(scales, [job.column_tile, span * 4, 0], barrier, stages.scales.index(stage))
            item += 1


@gluon.jit
def _load_activations(work: Work, x: tensor_descriptor, stages: ActivationStages) -> None:
    ROWS: constexpr = stages.x.shape[1]
    DEPTH: constexpr = stages.x.shape[2]
    follow_earlier_launch()
    item = 0
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = _job(work, number)
        for first in range(job.first_span * SPAN, job.last_span * SPAN, DEPTH):
            stage, barrier = claim(stages.ring, item, 2 * ROWS * DEPTH)
            start_bulk_load(x, [job.row_tile * ROWS, first], barrier, stages.x.index(stage))
            item += 1


@gluon.jit
def _store_rows(values: tensor, first_row: tensor, first_column: tensor, job: Job, output: Output) -> None:
    out, rows, columns = output.target.out, output.rows, output.columns
    column = first_column + gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))
    row = first_row + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    pointers = (out.data + column)[:, None] + ((job.split * rows + row).to(gl.int64) * out.strides[0])[None, :]
    gl.store(pointers, values, (column < columns)[:, None] & (row < rows)[None, :])


@gluon.jit
def _store(sums: tensor, job: Job, output: Output, HALF: constexpr) -> None:
    ROWS: constexpr = sums.shape[1]
    first_row, first_column = job.row_tile * ROWS, job.column_tile * COLUMNS + 64 * HALF
    column = first_column + gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))
    values = finish(sums, output.target, column[:, None], output.columns, MISSING_FACTOR)
    values = values.to(output.target.out.data.dtype.element_ty)

    WIDTH: constexpr = 128 // values.dtype.primitive_bitwidth
    STORED: constexpr = gl.BlockedLayout([WIDTH, 1], [64 // WIDTH, WIDTH // 2], [1, 4], [0, 1])
    if ROWS == 256 and WIDTH == 8:
        # Two rounds through shared memory, where `convert_layout` would take sixteen. There is no room for one.
        halves = values.reshape(64, 2, ROWS // 2).permute(0, 2, 1).split()
        staging = gl.allocate_shared_memory(values.dtype, [64, ROWS // 2], gl.NVMMASharedLayout(128, 16, 2, True))
        for i in gl.static_range(2):
            staging.store(halves[i])
            _store_rows(staging.load(STORED), first_row + i * (ROWS // 2), first_column, job, output)
    else:
        _store_rows(gl.convert_layout(values, STORED), first_row, first_column, job, output)


@gluon.jit
def _multiply(
    work: Work, weight_stages: WeightStages, x_stages: ActivationStages, output: Output, HALF: constexpr
) -> None:
    ROWS: constexpr = x_stages.x.shape[1]
    STEPS_IN_AN_ITEM: constexpr = x_stages.x.shape[2] // STEP
    PRODUCT: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    weight_item = 0
    x_item = 0
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = _job(work, number)
        sums = gl.zeros([64, ROWS], gl.float32, PRODUCT)
        for _ in range(job.first_span, job.last_span):
            stage = receive(weight_stages.ring, weight_item)
            blocks = load_blocks(weight_stages.codes.index(stage), HALF)
            scales = load_scales(weight_stages.scales.index(stage).reshape([4, 128]), HALF)
            for step in gl.static_range(STEPS_IN_A_SPAN):
                weights = widen(blocks[step], scales[step], x_stages.x.dtype, PRODUCT)
                if step % STEPS_IN_AN_ITEM == 0:
                    x = x_stages.x.index(receive(x_stages.ring, x_item))
                    x_item += 1
                right = x.slice(step % STEPS_IN_AN_ITEM * STEP, STEP, 1).permute((1, 0))
                # This step's product runs while the next one's weights are decoded.
                sums = warpgroup_mma_wait(1, deps=[warpgroup_mma(weights, right, sums, is_async=True)])
                if step % STEPS_IN_AN_ITEM == 0 and step > 0:
                    release(x_stages.ring, x_item - 2)
            # Only now has every load from the stage surely returned.
            release(weight_stages.ring, weight_item)
            weight_item += 1
            # ptxas serialises all products if one that reads registers is still running when the loop repeats.
            sums = warpgroup_mma_wait(0, deps=[sums])
            release(x_stages.ring, x_item - 1)
        _store(sums, job, output, HALF)


@gluon.jit(do_not_specialize=["spans", "splits"])
def multiply_tiles(
    x: tensor_descriptor,
    codes: tensor_descriptor,
    scales: tensor_descriptor,
    output: Output,
    spans: tensor,
    splits: tensor,
    X_STAGES: constexpr,
    WEIGHT_STAGES: constexpr,
    REGISTERS: constexpr,
) -> None:
    ROWS: constexpr = x.block_type.shape[0]
    row_tiles, column_tiles = (output.rows + ROWS - 1) // ROWS, (gl.to_tensor(output.columns) + COLUMNS - 1) // COLUMNS
    work = Work(row_tiles, column_tiles, spans, splits, row_tiles * column_tiles * splits)
    x_stages, weight_stages = new_stages(x, codes, scales, X_STAGES, WEIGHT_STAGES)
    gl.warp_specialize(
        [
            (_multiply, (work, weight_stages, x_stages, output, 0)),
            (_multiply, (work, weight_stages, x_stages, output, 1)),
            (_load_weights, (work, codes, scales, weight_stages)),
            (_load_activations, (work, x, x_stages)),
        ],
        [4, 1, 1],
        [REGISTERS, 32, 32],
    )
