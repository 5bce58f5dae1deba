"""The role that copies every other row of codes, where K is an odd number of blocks and TMA cannot load those."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run
from ..widen import SPAN
from .fragments import LINES
from .jobs import Job, Work, job_of
from .protocol import (
    COPYING_WARPS,
    LINE_BYTES,
    WEIGHTS,
    Item,
    Stages,
    address_of_line,
    arrive_after_copies,
    await_free,
    first_item,
    following,
)

_PREFETCH = constexpr("{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }")
_PREFETCHED_DEPTH = constexpr(4 * SPAN.value)


class OddRows(NamedTuple):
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
    place += line * LINE_BYTES + (block * 8 ^ line * 16)
    operands = place, source.to(gl.int64), rows.stride.to(gl.uint32), left
    run(_copy_ptx(COUNT, 2 * COPYING_WARPS), "=r,r,l,r,r", operands)


@gluon.jit
def copy_rows_of_job(job: Job, rows: OddRows, stages: Stages, item: Item, TILE: constexpr) -> Item:
    for ahead in range(TILE.depth, _PREFETCHED_DEPTH, TILE.depth):
        _prefetch(rows, job, job.first + ahead, TILE)
    for first in range(job.first, job.last, TILE.depth):
        await_free(stages, WEIGHTS, item)
        for part in gl.static_range(LINES // TILE.columns):
            place = address_of_line(stages, item, (LINES + part * TILE.columns) // 2)
            _copy(rows, job, first + part * SPAN, place, TILE.columns // 2)
        arrive_after_copies(stages, item)
        _prefetch(rows, job, first + _PREFETCHED_DEPTH, TILE)
        item = following(WEIGHTS, item, TILE)
    return item


@gluon.jit
def copy_odd_rows(work: Work, rows: OddRows, stages: Stages, TILE: constexpr) -> None:
    item = first_item()
    for number in range(gl.program_id(0), work.jobs, gl.num_programs(0)):
        item = copy_rows_of_job(job_of(work, number, TILE), rows, stages, item, TILE)
