"""The two ways to divide requests among programs, and their merges."""

import triton
import triton.language as tl

from ..._runtime import Strided
from ..arguments import Inputs, Outputs, Partials
from ..merge import Lanes, merge_chunks, merge_record
from ..results import forget_record, store_chunk, store_segment, write_rows
from ..schedule import (
    TILE_HEADS,
    Schedule,
    Work,
    chunk_tokens,
    divide_cells,
    first_segment,
    heads_of,
    is_live,
    next_segment,
    read_bounds,
)
from .attention import attend


@triton.jit(do_not_specialize=["aux_length", "work"])
def attend_split(
    inputs: Inputs,
    outputs: Outputs,
    aux: Strided,
    aux_length: tl.tensor,
    work: Work,
    SCORE_MOD: tl.constexpr,
    FORM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A chunk's tiles are neighbours in the grid, so that they read a token's heads at about the same time."""
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    request, tile, split = tl.program_id(0) // work.tiles, tl.program_id(0) % work.tiles, tl.program_id(1)
    begin = tl.load(inputs.indptr + request)
    length = tl.load(inputs.indptr + request + 1) - begin
    size = chunk_tokens(work, request, length)
    if split.to(tl.int64) * size < length:
        first = split * size
        last = first + tl.minimum(size, length - first)
        out, log = attend(inputs, aux, aux_length, tile, request, begin, length, first, last, SCORE_MOD, FORM)
        _, first_head, heads = heads_of(tile, inputs.group, TILE_HEADS)
        row, channel = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, FORM.value_channels)[None, :]
        store_chunk(outputs, (request, first_head + row), split, row < heads, channel, out, log, FORM.value_dim)


@triton.jit(do_not_specialize=["aux_length", "work"])
def attend_lean(
    inputs: Inputs,
    outputs: Outputs,
    partials: Partials,
    work: Work,
    aux: Strided,
    aux_length: tl.tensor,
    SCORE_MOD: tl.constexpr,
    FORM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    if work.bounds is not None:
        start, stop = read_bounds(work)
        work = Work(start, stop, *work[2:])
        if start == stop:
            return
    forget_record(partials, work)
    span, share = divide_cells(inputs.indptr, work)
    schedule = Schedule(inputs.indptr, work, span, share)
    segment = first_segment(schedule, tl.arange(0, 512))
    while is_live(schedule, segment):
        tile, request, begin, length, _anchor, first, last, _row, _split = segment
        out, log = attend(inputs, aux, aux_length, tile, request, begin, length, first, last, SCORE_MOD, FORM)
        row, channel = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, FORM.value_channels)[None, :]
        store_segment(
            outputs, partials, schedule, segment, inputs.group, row, channel, out, log, FORM.value_dim, write_rows
        )
        segment = next_segment(schedule, segment)


@triton.jit
def _lanes(row: tl.tensor, CHANNELS: tl.constexpr, PARTS: tl.constexpr) -> Lanes:
    """One head."""
    channel = tl.arange(0, CHANNELS)[None, :]
    return Lanes(tl.full((1, 1), row, tl.int32), channel, (tl.arange(0, PARTS)[:, None],))


@triton.jit
def merge_lean(
    outputs: Outputs,
    partials: Partials,
    group: tl.tensor,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    lanes = _lanes(tl.program_id(1), CHANNELS, PARTS)
    merge_record(outputs, partials, tl.program_id(0), group, lanes, TILE_HEADS, VALUE_DIM)


@triton.jit(do_not_specialize=["work", "heads"], do_not_specialize_on_alignment=["indptr"])
def merge_splits(
    outputs: Outputs,
    indptr: tl.tensor,
    work: Work,
    heads: tl.tensor,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    turn = tl.program_id(0) // heads, tl.num_programs(0) // heads
    lanes = _lanes(tl.program_id(0) % heads, CHANNELS, PARTS)
    merge_chunks(outputs, indptr, work, turn, heads, lanes, VALUE_DIM, OVERLAPS)
