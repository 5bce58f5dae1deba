"""The two ends of a segment: loading its queries, and storing its result."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ...cache.fp8 import widen_e4m3
from ..persistent.results import LOG2E, Results, finish_heads, is_partial, store_partial, token_start
from ..persistent.sources import Queries, query_rows
from .gather import piece_of
from .layouts import PIECE, PIECES, SUMS, by_row, channels_of, down_rows, operand, scores_layout
from .softmax import Softmax


@gluon.jit
def load_queries(queries: Queries, batch: tensor, token: tensor, HEADS: constexpr, HAS_ROPE: constexpr) -> gl.tuple:
    """By piece, as whole cache lines."""
    rows = query_rows(queries, gl.arange(0, HEADS, by_row(PIECE)), batch, token)
    DTYPE: constexpr = queries.data.dtype.element_ty
    pieces = ()
    for i in gl.static_range(PIECES + HAS_ROPE):
        pointers, is_head = piece_of(rows, 16 * DTYPE.primitive_bitwidth * i, 64 if i < PIECES else 32, DTYPE, PIECE)
        pieces += (gl.load(pointers, is_head, 0),)
    return pieces


@gluon.jit
def _in_runs(x: tensor, RUN: constexpr, LAYOUT: constexpr) -> gl.tuple:
    """Of so many channels."""
    if x.shape[2] <= RUN:
        return (gl.convert_layout(x, LAYOUT, assert_trivial=True),)
    else:
        low, high = gl.split(x.reshape([2, x.shape[1], 2, x.shape[2] // 2]).permute((0, 1, 3, 2)))
        return _in_runs(low, RUN, LAYOUT) + _in_runs(high, RUN, LAYOUT)


@gluon.jit
def as_operands(pieces: gl.tuple) -> gl.tuple:
    """For each piece, its runs of channels.

    With runs of 16, one ldmatrix brings two tiles of keys, whose products need not wait for each other.
    """
    HEADS: constexpr = pieces[0].shape[1]
    LAYOUT: constexpr = operand(0, scores_layout(HEADS))
    operands = ()
    for i in gl.static_range(len(pieces)):
        piece = pieces[i]
        if piece.dtype == gl.uint8:
            piece = widen_e4m3(piece, False).to(gl.float16)
        operands += (_in_runs(gl.convert_layout(piece, LAYOUT), 64 if HEADS == 16 else 16, LAYOUT),)
    return operands


@gluon.jit
def finish(results: Results, target: tensor, state: Softmax, of_values: tensor, VARIANT: constexpr) -> None:
    HEADS: constexpr = state.base.shape[0]
    total = gl.convert_layout(gl.sum(state.totals, 1), state.base.type.layout, assert_trivial=True)
    top = state.top / LOG2E
    normaliser = finish_heads(results, target, gl.arange(0, HEADS, total.type.layout), top, state.base, total, VARIANT)
    normaliser = down_rows(gl.convert_layout(normaliser * of_values, by_row(SUMS)), SUMS)
    if VARIANT.splits and is_partial(target):
        for i in gl.static_range(PIECES):
            store_partial(
                results, target, (state.sums[i] * normaliser).permute((1, 0, 2)).reshape([HEADS, 128]), 128 * i
            )
    else:
        head = down_rows(gl.program_id(0) * 64 + gl.arange(0, HEADS, by_row(PIECE)), PIECE)
        starts = token_start(results, target >> 1) + head * 512 + channels_of(64, PIECE)
        for i in gl.static_range(PIECES):
            out = (state.sums[i] * normaliser).to(results.out.dtype.element_ty)
            gl.store(starts + 128 * i, gl.convert_layout(out, PIECE), head < results.heads)
