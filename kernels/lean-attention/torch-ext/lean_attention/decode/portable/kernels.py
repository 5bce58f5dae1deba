"""The two ways to divide requests among programs."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..arguments import Inputs, Outputs, Partials
from ..merge import merge_parts
from ..results import forget_record, store_output, store_segment
from ..schedule import TILE_HEADS, Work, first_segment, heads_of, is_live, next_segment, tokens_of
from .attention import attend


@triton.jit
def _chunk_tokens(counts: tl.tensor, request: tl.tensor, length: tl.tensor, splits: tl.tensor) -> tl.tensor:
    """Clamping the count to the scratch means that no token is dropped."""
    count = splits
    if counts is not None:
        count = tl.minimum(tl.maximum(tl.load(counts + request), 1), splits)
    return tl.maximum(tl.cdiv(tl.cdiv(length, count), 32), 1) * 32


@triton.jit(do_not_specialize=["aux_length", "tiles"], do_not_specialize_on_alignment=["counts"])
def attend_split(
    inputs: Inputs,
    outputs: Outputs,
    aux: Strided,
    aux_length: tl.tensor,
    counts: tl.tensor,
    tiles: tl.tensor,
    SCORE_MOD: tl.constexpr,
    FORM: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A chunk's tiles are neighbours in the grid, so that they read a token's heads at about the same time."""
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    request, tile, split = tl.program_id(0) // tiles, tl.program_id(0) % tiles, tl.program_id(1)
    begin = tl.load(inputs.indptr + request)
    length = tl.load(inputs.indptr + request + 1) - begin
    size = _chunk_tokens(counts, request, length, outputs.splits)
    if split.to(tl.int64) * size < length:
        first = split * size
        last = first + tl.minimum(size, length - first)
        out, log = attend(inputs, aux, aux_length, tile, request, begin, length, first, last, SCORE_MOD, FORM)
        _, first_head, heads = heads_of(tile, inputs.group)
        row, channel = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, FORM.value_channels)[None, :]
        steps = split.to(tl.int64) * outputs.split_stride
        values = address(outputs.logits, (request, first_head + row)) + steps * FORM.value_dim + channel
        tl.store(values, out, (row < heads) & (channel < FORM.value_dim))
        tl.store(address(outputs.lse, (request, first_head + row)) + steps, log, row < heads)


@triton.jit(do_not_specialize=["heads"], do_not_specialize_on_alignment=["indptr", "counts"])
def merge_splits(
    outputs: Outputs,
    indptr: tl.tensor,
    counts: tl.tensor,
    heads: tl.tensor,
    VALUE_DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
    PARTS: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """One program takes one head, so its bits ignore the batch."""
    request, head = tl.program_id(0) // heads, tl.full((1, 1), tl.program_id(0) % heads, tl.int32)
    length = tl.load(indptr + request + 1) - tl.load(indptr + request)
    count = tl.cdiv(length, _chunk_tokens(counts, request, length, outputs.splits))
    if OVERLAPS:
        tl.extra.cuda.gdc_wait()
    channel = tl.arange(0, CHANNELS)[None, :]
    outs, logs = address(outputs.logits, (request, head)), address(outputs.lse, (request, head))
    out, log = merge_parts(outs, logs, outs, logs, outputs.split_stride, count, channel, VALUE_DIM, PARTS)
    store_output(outputs, request, head, head >= 0, channel, out, log, VALUE_DIM)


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
    forget_record(partials)
    schedule, segment = first_segment(inputs.indptr, work, tl.arange(0, 512))
    while is_live(schedule, segment):
        first, last = tokens_of(schedule, segment)
        tile, request, begin, length = segment.tile, segment.request, segment.begin, segment.length
        out, log = attend(inputs, aux, aux_length, tile, request, begin, length, first, last, SCORE_MOD, FORM)
        row, channel = tl.arange(0, TILE_HEADS)[:, None], tl.arange(0, FORM.value_channels)[None, :]
        store_segment(outputs, partials, schedule, segment, inputs.group, row, channel, out, log, FORM.value_dim)
        segment = next_segment(schedule, segment)
