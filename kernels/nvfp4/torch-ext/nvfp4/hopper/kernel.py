"""The persistent product. It computes `weights @ x.T`, since only a product's left side can come from registers.

Two warps load, one the packed weights and one the activations. Two warpgroups each decode and multiply 64 of a
tile's 128 weight rows, which are the result's columns.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..shared.results import finish
from ..shared.schedule import steps_of_split, tile_in_bands
from .compat import start_bulk_load
from .ring import Ring, claim, new_ring, receive, release
from .widen import MISSING_FACTOR, SPAN, STEP, STEPS_IN_A_SPAN, load_blocks, load_scales, widen

COLUMNS = constexpr(128)


class Plan(NamedTuple):
    """A job is one split of one tile."""

    row_tiles: Any
    column_tiles: Any
    spans: Any
    splits: Any
    jobs: Any


class Job(NamedTuple):
    row_tile: Any
    column_tile: Any
    split: Any
    first_span: Any
    last_span: Any


@gluon.jit
def _job(plan: Plan, number: tensor) -> Job:
    row_tile, column_tile = tile_in_bands(number // plan.splits, plan.row_tiles, plan.column_tiles)
    split = number % plan.splits
    first_span, last_span = steps_of_split(split, plan.splits, plan.spans)
    return Job(row_tile, column_tile, split, first_span, last_span)


@gluon.jit
def _load_weights(
    plan: Plan, codes: tensor_descriptor, scales: tensor_descriptor, ring: Ring,
    code_stages: shared_memory_descriptor, scale_stages: shared_memory_descriptor,
) -> None:  # fmt: skip
    item = 0
    for number in range(gl.program_id(0), plan.jobs, gl.num_programs(0)):
        job = _job(plan, number)
        for span in range(job.first_span, job.last_span):
            stage, barrier = claim(ring, item, COLUMNS * (SPAN // 2 + SPAN // 16))
            start_bulk_load(codes, [job.column_tile * COLUMNS, span * (SPAN // 4)], barrier, code_stages.index(stage))
            start_bulk_load(scales, [job.column_tile, span * 4, 0], barrier, scale_stages.index(stage))
            item += 1


@gluon.jit
def _load_activations(plan: Plan, x: tensor_descriptor, ring: Ring, stages: shared_memory_descriptor) -> None:
    ROWS: constexpr = stages.shape[1]
    DEPTH: constexpr = stages.shape[2]
    # Only this warp reads what the launch before this one writes, and no result is stored before it has.
    gl.inline_asm_elementwise("griddepcontrol.wait;", "=r", [], gl.int32, False, 1)
    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], gl.int32, False, 1)
    item = 0
    for number in range(gl.program_id(0), plan.jobs, gl.num_programs(0)):
        job = _job(plan, number)
        for first in range(job.first_span * SPAN, job.last_span * SPAN, DEPTH):
            stage, barrier = claim(ring, item, 2 * ROWS * DEPTH)
            start_bulk_load(x, [job.row_tile * ROWS, first], barrier, stages.index(stage))
            item += 1


@gluon.jit
def _store_rows(values: tensor, first_row: tensor, first_column: tensor, job: Job, results: gl.tuple) -> None:
    out, out_stride, _, _, _, rows, columns = results
    column = first_column + gl.arange(0, 64, gl.SliceLayout(1, values.type.layout))
    row = first_row + gl.arange(0, values.shape[1], gl.SliceLayout(0, values.type.layout))
    pointers = (out + column)[:, None] + ((job.split * rows + row).to(gl.int64) * out_stride)[None, :]
    gl.store(pointers, values, (column < columns)[:, None] & (row < rows)[None, :])


@gluon.jit
def _store(sums: tensor, job: Job, results: gl.tuple, HALF: constexpr) -> None:
    out, _, alpha, alpha_stride, bias, _, columns = results
    ROWS: constexpr = sums.shape[1]
    first_row, first_column = job.row_tile * ROWS, job.column_tile * COLUMNS + 64 * HALF
    column = first_column + gl.arange(0, 64, gl.SliceLayout(1, sums.type.layout))
    values = finish(sums, alpha, alpha_stride, bias, column[:, None], columns, MISSING_FACTOR).to(out.dtype.element_ty)

    WIDTH: constexpr = 128 // values.dtype.primitive_bitwidth
    STORED: constexpr = gl.BlockedLayout([WIDTH, 1], [64 // WIDTH, WIDTH // 2], [1, 4], [0, 1])
    if ROWS == 256 and WIDTH == 8:
        # Two rounds through shared memory, where `convert_layout` would take sixteen. There is no room for one.
        halves = values.reshape(64, 2, ROWS // 2).permute(0, 2, 1).split()
        staging = gl.allocate_shared_memory(values.dtype, [64, ROWS // 2], gl.NVMMASharedLayout(128, 16, 2, True))
        for i in gl.static_range(2):
            staging.store(halves[i])
            _store_rows(staging.load(STORED), first_row + i * (ROWS // 2), first_column, job, results)
    else:
        _store_rows(gl.convert_layout(values, STORED), first_row, first_column, job, results)


@gluon.jit
def _multiply(plan: Plan, buffers: gl.tuple, results: gl.tuple, HALF: constexpr) -> None:
    weight_ring, code_stages, scale_stages, x_ring, x_stages = buffers
    ROWS: constexpr = x_stages.shape[1]
    STEPS_IN_AN_ITEM: constexpr = x_stages.shape[2] // STEP
    PRODUCT: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    weight_item = 0
    x_item = 0
    for number in range(gl.program_id(0), plan.jobs, gl.num_programs(0)):
        job = _job(plan, number)
        sums = gl.zeros([64, ROWS], gl.float32, PRODUCT)
        for _ in range(job.first_span, job.last_span):
            stage = receive(weight_ring, weight_item)
            blocks = load_blocks(code_stages.index(stage), HALF)
            scales = load_scales(scale_stages.index(stage).reshape([4, 128]), HALF)
            for step in gl.static_range(STEPS_IN_A_SPAN):
                weights = widen(blocks[step], scales[step], x_stages.dtype, PRODUCT)
                if step % STEPS_IN_AN_ITEM == 0:
                    x = x_stages.index(receive(x_ring, x_item))
                    x_item += 1
                right = x.slice(step % STEPS_IN_AN_ITEM * STEP, STEP, 1).permute((1, 0))
                # This step's product runs while the next one's weights are decoded.
                sums = warpgroup_mma_wait(1, deps=[warpgroup_mma(weights, right, sums, is_async=True)])
                if step % STEPS_IN_AN_ITEM == 0 and step > 0:
                    release(x_ring, x_item - 2)
            release(weight_ring, weight_item)  # only now has every load from the stage surely returned
            weight_item += 1
            # ptxas serialises all products if one that reads registers is still running when the loop repeats.
            sums = warpgroup_mma_wait(0, deps=[sums])
            release(x_ring, x_item - 1)
        _store(sums, job, results, HALF)


@gluon.jit
def _stages_for(descriptor: tensor_descriptor, STAGES: constexpr) -> shared_memory_descriptor:
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES] + descriptor.block_type.shape, descriptor.layout)


@gluon.jit(do_not_specialize=["alpha_stride", "rows", "spans", "splits"])
def multiply_tiles(
    x: tensor_descriptor, codes: tensor_descriptor, scales: tensor_descriptor,
    out: tensor, out_stride: tensor, alpha: tensor, alpha_stride: tensor, bias: tensor,
    rows: tensor, columns: tensor, spans: tensor, splits: tensor,
    X_STAGES: constexpr, WEIGHT_STAGES: constexpr, REGISTERS: constexpr,
) -> None:  # fmt: skip
    ROWS: constexpr = x.block_type.shape[0]
    row_tiles, column_tiles = (rows + ROWS - 1) // ROWS, (gl.to_tensor(columns) + COLUMNS - 1) // COLUMNS
    plan = Plan(row_tiles, column_tiles, spans, splits, row_tiles * column_tiles * splits)
    x_ring, x_stages = new_ring(X_STAGES), _stages_for(x, X_STAGES)
    weight_ring = new_ring(WEIGHT_STAGES)
    code_stages, scale_stages = _stages_for(codes, WEIGHT_STAGES), _stages_for(scales, WEIGHT_STAGES)
    fence_async_shared()  # TMA signals the barriers
    buffers = (weight_ring, code_stages, scale_stages, x_ring, x_stages)
    gl.warp_specialize(
        [
            (_multiply, (plan, buffers, (out, out_stride, alpha, alpha_stride, bias, rows, columns), 0)),
            (_multiply, (plan, buffers, (out, out_stride, alpha, alpha_stride, bias, rows, columns), 1)),
            (_load_weights, (plan, codes, scales, weight_ring, code_stages, scale_stages)),
            (_load_activations, (plan, x, x_ring, x_stages)),
        ],
        [4, 1, 1],
        [REGISTERS, 32, 32],
    )
