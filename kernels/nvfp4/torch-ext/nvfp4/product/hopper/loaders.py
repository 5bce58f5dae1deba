"""The roles that fill the stages."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.gluon import start_bulk_load
from ..._runtime.ptx import run
from .descriptors import start_loading_codes
from .fragments import LINES
from .jobs import Job, Work, job_of
from .protocol import (
    ACTIVATIONS,
    COPYING_WARPS,
    WEIGHTS,
    Stages,
    address_in,
    arrive_after_copies,
    claim,
    filled_address,
    first_item,
    follow_earlier_launch,
    following,
)
from .widen import SPAN, STEP

_LINE_BYTES = constexpr(SPAN.value // 2)
_STAGE_BYTES = constexpr(LINES.value * _LINE_BYTES.value)
_PREFETCH = constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }")
_PREFETCHED_DEPTH = constexpr(4 * SPAN.value)


class OddRows(NamedTuple):
    """Of the weights' codes, where those rows are aligned only to 8 bytes. Threads copy them, a block at a time."""

    data: Any  # an element is a block
    stride: Any
    count: Any


@gluon.jit
def _thread() -> tensor:
    return gl.arange(0, 32 * COPYING_WARPS, gl.BlockedLayout([1], [32], [COPYING_WARPS], [0]))


@gluon.jit
def _prefetch(rows: OddRows, job: Job, first: tensor, TILE: constexpr) -> None:
    """A stage's codes. Copies wait in the little that is left of L1, so they must find their data in L2."""
    row, start = job.column // 2 + _thread() % (TILE.columns // 2), first + _thread() // (TILE.columns // 2) * SPAN
    source = rows.data + row.to(gl.int64) * rows.stride + start // 16
    run(_PREFETCH, "=r,l,r", (source.to(gl.int64), ((row < rows.count) & (start < job.last)).to(gl.int32)))


@gluon.constexpr_function
def _copy_ptx(rows: int, at_once: int) -> str:
    """For a thread's rows, of which those below $4 exist. In one piece, or LLVM would keep each one's address."""
    lines = ["{ .reg .pred p; .reg .b32 place; .reg .b64 source;"]
    for row in range(0, rows, at_once):
        lines.append(f"xor.b32 place, $1, {row % 8 * 16}; mad.wide.u32 source, $3, {8 * row}, $2;")
        lines.append(f"setp.gt.s32 p, $4, {row}; @p cp.async.ca.shared.global [place + {128 * row}], [source], 8;")
    return "\n".join([*lines, "}"])


@gluon.jit
def _copy(rows: OddRows, job: Job, first: tensor, place: tensor, COUNT: constexpr) -> None:
    """With TMA's swizzle. Past either edge the stage holds anything: its scales are 0, or its sums are not stored."""
    line, block = _thread() // 16, _thread() % 16
    source = rows.data + (job.column // 2 + line).to(gl.int64) * rows.stride + (first // 16 + block)
    left = gl.where(first + 16 * block < job.last, rows.count - job.column // 2 - line, 0)
    place += line * _LINE_BYTES + (block * 8 ^ line * 16)
    operands = place, source.to(gl.int64), rows.stride.to(gl.uint32), left
    run(_copy_ptx(COUNT, 2 * COPYING_WARPS), "=r,r,l,r,r", operands)


@gluon.jit
def load_weights(work: Work, odd_rows: OddRows, scales: tensor_descriptor, stages: Stages, TILE: constexpr) -> None:
    """TMA loads every row of codes or, given `odd_rows`, every other."""
    WARPS: constexpr = 1 if odd_rows is None else COPYING_WARPS
    GAP: constexpr = 1 if odd_rows is None else 2
    item = first_item()
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        job = job_of(work, number, TILE)
        if odd_rows is not None:
            for ahead in range(0, _PREFETCHED_DEPTH, TILE.depth):
                _prefetch(odd_rows, job, job.first + ahead, TILE)
        for first in range(job.first, job.last, TILE.depth):
            filled = claim(stages, WEIGHTS, item, 4 * scales.block_type.numel + _STAGE_BYTES // GAP)
            barrier, stage = filled_address(stages, WEIGHTS, item), address_in(stages, stages.codes)
            for part in gl.static_range(LINES // TILE.columns):
                place = stage + item.stage * _STAGE_BYTES + part * TILE.columns // GAP * _LINE_BYTES
                word = (first + part * SPAN) // 8
                start_loading_codes(place, job.column // GAP, word, barrier, work.row_tiles == 1, WARPS)
                if odd_rows is not None:
                    _copy(odd_rows, job, first + part * SPAN, place + _STAGE_BYTES // 2, TILE.columns // 2)
            start_bulk_load(scales, [job.column // 128, first // STEP, 0], filled, stages.scales.index(item.stage))
            if odd_rows is not None:
                arrive_after_copies(stages, item)
                _prefetch(odd_rows, job, first + _PREFETCHED_DEPTH, TILE)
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
