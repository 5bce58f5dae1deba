"""Which products the Hopper kernel takes, its tiles, and its launches."""

from typing import NamedTuple

import torch
from triton.experimental.gluon import language as gl

from ..._runtime import Descriptor, Device, Operand, Options, Plan, Strided, cdiv, is_aligned, varying
from ...layouts import round_up
from ...quantization.decoder import Source
from ...quantization.scales import grid_of_tiles
from ..op import Product
from ..results import Target, in_splits
from ..schedule import column_groups, count_row_tiles
from . import activations, few_rows
from .kernel import COLUMNS, Output, multiply_tiles
from .widen import SPAN, STEP

_SWIZZLED = gl.NVMMASharedLayout(128, 16, 2)
_PLAIN = gl.NVMMASharedLayout(0, 32, 3)

# The kernel for few rows never splits the depth. Its last wave may waste as much as the launches that it saves.
_DEPTH_OF_TWO_LAUNCHES = 4608
# Each of its programs reads all the activations, which with 8 rows outweighs those launches in a larger layer.
_MOST_WEIGHTS_FOR_ALL_ROWS = 1 << 25
_WARPS_ON_A_MULTIPROCESSOR = 16


class Tiling(NamedTuple):
    rows: int
    x_depth: int  # of a stage
    x_stages: int
    weight_stages: int
    programs: int  # on a multiprocessor


# Few rows wait for memory, where more loads in flight only compete. Many wait for the tensor cores.
TILINGS = (
    Tiling(16, 256, 2, 2, 2),
    Tiling(64, 64, 4, 3, 2),
    Tiling(128, 128, 4, 3, 1),
    Tiling(256, 64, 4, 2, 1),
)


def declines(call: Product, device: Device) -> str | None:
    """TMA needs alignment, and whole tiles of scales have no padding to mask."""
    codes, scales, depth = call.weights.data, call.weights.scales, call.weights.depth
    if depth == 0 or depth % STEP.value:
        return f"K is {depth}, not a positive multiple of {STEP.value}"
    if not is_aligned(codes, 0):
        return "the weights' codes do not start on a multiple of 16 bytes"
    if not is_aligned(scales, 0):
        return "the weights' scales do not start on a multiple of 16 bytes"
    if codes.stride(0) % 16 or codes.stride(0) < depth // 2:
        return f"the weights' rows are {codes.stride(0)} bytes apart, not a multiple of 16 from {depth // 2} up"
    return None


def build(plan: Plan, call: Product) -> None:
    if _suits_one_launch(call, plan.device):
        _launch_few_rows(plan, call)
        return
    for chunk in call.chunks():
        rows = chunk.x.rows
        tiling = next((tiling for tiling in TILINGS[:-1] if rows <= tiling.rows), TILINGS[-1])
        programs = plan.device.multiprocessors * tiling.programs
        x = _arranged(plan, chunk)
        row_tiles = count_row_tiles(rows, tiling.rows)
        for columns, splits in column_groups(row_tiles, call.weights.rows, call.weights.depth, programs):
            _launch(plan, x, chunk.of_columns(columns), tiling, splits, programs)


def _programs_for_few_rows(call: Product) -> int:
    return round_up(call.weights.rows, COLUMNS.value) // few_rows.COLUMNS.value


def _suits_one_launch(call: Product, device: Device) -> bool:
    x, columns, depth = call.x, call.weights.rows, call.weights.depth
    if x.scales is not None or columns == 0:
        return False
    idle = -_programs_for_few_rows(call) % device.multiprocessors
    if idle * depth > _DEPTH_OF_TWO_LAUNCHES * device.multiprocessors:
        return False
    most_rows = few_rows.ROWS.value if columns * depth <= _MOST_WEIGHTS_FOR_ALL_ROWS else few_rows.ROWS.value // 2
    return 0 < x.rows <= most_rows and is_aligned(x.data)


def _launch_few_rows(plan: Plan, call: Product) -> None:
    programs, depth = _programs_for_few_rows(call), call.weights.depth
    at_once = _WARPS_ON_A_MULTIPROCESSOR * plan.device.multiprocessors
    warps = next((n for n in (16, 8) if programs * n <= at_once and n * SPAN.value < 2 * depth), 4)
    plan.launch(
        few_rows.multiply_few_rows,
        (programs,),
        Options(warps=warps, registers=2048 // _WARPS_ON_A_MULTIPROCESSOR),
        x=Strided(call.x.data, call.x.data.strides[:1]),
        codes=Strided.of_rows(call.weights.data.view(torch.int16)),
        scales=call.weights.scales.view(torch.int32),
        output=Output(Target.of(call.results), varying(call.x.rows), call.weights.rows),
        chunks=depth // STEP.value,
    )


def _arranged(plan: Plan, call: Product) -> Operand:
    x, depth = call.x, call.weights.depth
    # Decoded values fit either 16-bit type, and the weights decode to float16 in fewer instructions.
    dtype = x.data.dtype if x.scales is None else torch.float16
    out = call.scratch.take("activations", (x.rows, round_up(depth, SPAN.value)), dtype)
    plan.launch(
        activations.arrange_span,
        grid_of_tiles(out.shape, activations.ROWS.value, SPAN.value),
        Options(warps=4),
        x=Source.of(x),
        out=out,
        rows=x.rows,
        depth=depth,
        LAYOUT=x.layout,
    )
    return out


def _launch(plan: Plan, x: Operand, call: Product, tiling: Tiling, splits: int, programs: int) -> None:
    rows, columns = x.shape[0], call.weights.rows
    column_tiles, scale_tiles = cdiv(columns, COLUMNS.value), call.weights.depth // STEP.value
    jobs = count_row_tiles(rows, tiling.rows) * column_tiles * splits
    words = call.weights.scales.as_strided((column_tiles, scale_tiles, 512), (scale_tiles * 512, 512, 1))
    # Three warpgroups share a program's registers, and the one that loads keeps 32.
    registers = 512 // tiling.programs // 3 // 8 * 8
    with in_splits(plan, call.scratch, call.results, splits, overlaps=True) as target:
        plan.launch(
            multiply_tiles,
            (min(jobs, programs),),
            Options(warps=4, registers=registers, overlaps=True),
            x=Descriptor(x, [tiling.rows, tiling.x_depth], _SWIZZLED),
            codes=Descriptor(call.weights.data.view(torch.int16), [COLUMNS.value, SPAN.value // 4], _SWIZZLED),
            scales=Descriptor(words.view(torch.int32), [1, 4, 128], _PLAIN),
            output=Output(target, varying(rows), columns),
            spans=x.shape[1] // SPAN.value,
            splits=splits,
            X_STAGES=tiling.x_stages,
            WEIGHT_STAGES=tiling.weight_stages,
            REGISTERS=(3 * registers - 32) // 2 // 8 * 8,
        )
