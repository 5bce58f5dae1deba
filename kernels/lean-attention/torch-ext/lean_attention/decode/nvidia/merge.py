"""The merges. The GPU starts about one program in a nanosecond, so each takes several heads or runs of channels.

Warps never share a sum: each has its own head or its own channels, and all of their parts.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.language.extra.cuda import gdc_wait

from ..arguments import Outputs, Partials
from ..merge import Lanes, merge_chunks, merge_followers, merge_record
from ..schedule import Work, anchor_of, divide_cells, heads_of, length_of
from .operands import count_along


class MergeForm(NamedTuple):
    value_dim: int
    parts: int  # in the largest step
    heads: int  # for one program
    channels: int  # likewise
    overlaps: bool
    turns: int = 1  # the records that a program of `merge_lean` looks at


@gluon.constexpr_function
def _layout(parts: int, heads: int, channels: int, warps: int) -> gl.DistributedLinearLayout:
    """Lanes that a warp's channels leave over take parts. A blocked layout would repeat each log for four channels."""

    def bases(axis: int, size: int) -> list:
        return [[(1 << i) * (axis == a) for a in range(3)] for i in range(size.bit_length() - 1)]

    across, warp_bits = bases(2, channels) + bases(1, heads), warps.bit_length() - 1
    within = across[: len(across) - warp_bits] + bases(0, parts)
    shape = [parts, heads, channels]
    return gl.DistributedLinearLayout(
        within[:2] + within[7:], within[2:7], across[len(across) - warp_bits :], [], shape
    )


@gluon.jit
def _lanes(FORM: constexpr, SMALL_STEPS: constexpr) -> Lanes:
    PARTS: constexpr = FORM.parts
    HEADS: constexpr = FORM.heads
    CHANNELS: constexpr = FORM.channels
    LAYOUT: constexpr = _layout(PARTS, HEADS, CHANNELS, gl.num_warps())
    steps = (count_along(0, PARTS, LAYOUT),)
    if SMALL_STEPS and PARTS > 4:
        steps = (count_along(0, 4, LAYOUT),) + steps
    if SMALL_STEPS:
        steps = (count_along(0, 1, LAYOUT),) + steps
    row = gl.program_id(1) * HEADS + count_along(1, HEADS, LAYOUT)
    channel = count_along(2, CHANNELS, LAYOUT)
    if FORM.value_dim > CHANNELS:
        channel += gl.program_id(2) * CHANNELS
    return Lanes(row, channel, steps)


@gluon.jit(do_not_specialize=["owners"])
def merge_lean(
    outputs: Outputs, partials: Partials, group: tensor, owners: tensor, TILE_HEADS: constexpr, FORM: constexpr
) -> None:
    if FORM.overlaps:
        gdc_wait()
    TURNS: constexpr = FORM.turns
    lanes = _lanes(FORM, True)
    if TURNS == 1:
        merge_record(outputs, partials, gl.program_id(0), group, lanes, TILE_HEADS, FORM.value_dim)
    else:
        # Neighbours, since a long request leaves several in a row without a record.
        first, unfinished = gl.program_id(0) * TURNS, 0
        for turn in gl.static_range(TURNS):
            followers = gl.load(partials.records + (first + turn) * TILE_HEADS, first + turn < owners, 0)
            unfinished |= (followers > 0).to(gl.int32) << turn
        for owner in range(first, first + TURNS):
            if unfinished >> owner - first & 1 != 0:
                merge_record(outputs, partials, owner, group, lanes, TILE_HEADS, FORM.value_dim)


@gluon.jit(do_not_specialize=["work"], do_not_specialize_on_alignment=["indptr"])
def merge_few(
    outputs: Outputs,
    partials: Partials,
    group: tensor,
    indptr: tensor,
    work: Work,
    TILE_HEADS: constexpr,
    FORM: constexpr,
) -> None:
    """Lean's merge for a few long requests. It finds a tile's parts from `indptr`, while they are still being made."""
    request, tile = gl.program_id(0) // work.tiles, gl.program_id(0) % work.tiles
    span, share = divide_cells(indptr, work)
    anchor = tile * span + anchor_of(indptr, work, request)
    owner = (anchor // share).to(gl.int32)
    followers = ((anchor + length_of(indptr, request)) // share).to(gl.int32) - owner
    _, first_head, count = heads_of(tile, group, TILE_HEADS)
    heads, lanes = (first_head, count), _lanes(FORM, False)
    if FORM.overlaps:
        gdc_wait()
    if followers > 0:
        merge_followers(outputs, partials, request, heads, owner, followers, lanes, TILE_HEADS, FORM.value_dim, True)


@gluon.jit(do_not_specialize=["work", "heads"], do_not_specialize_on_alignment=["indptr"])
def merge_splits(outputs: Outputs, indptr: tensor, work: Work, heads: tensor, FORM: constexpr) -> None:
    turn, lanes = (gl.program_id(0), gl.num_programs(0)), _lanes(FORM, True)
    merge_chunks(outputs, indptr, work, turn, heads, lanes, FORM.value_dim, FORM.overlaps)
