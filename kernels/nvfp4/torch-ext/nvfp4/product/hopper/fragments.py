"""From a span's packed weights in shared memory to the left sides of its four steps' products, in registers.

A thread converts the scales of one step's worth of columns. In the plain order, it takes the rest from the three that
share its row, and all four read the whole row's codes.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor

from ..widen import BLOCKS_IN_A_SPAN, unstack, widen_bytes, widen_scales, widen_word

LINES = constexpr(128)  # of weights in a product, half for each warpgroup


class Form(NamedTuple):
    """Of the weights. A constexpr."""

    is_arranged: bool  # the order that `widen` describes
    is_parted: bool  # a stage has the even lines first, and then the odd ones
    reads_ahead: bool  # by one step, if the sums leave registers for that


@gluon.constexpr_function
def _by_line(steps: list[int], threads: list[int], size: int, is_parted: bool) -> gl.DistributedLinearLayout:
    """[line, element], with a product's lines. The lists say how far each bit of a register or a thread moves."""
    lines = [[line, 0] for line in ((64, 1, 2, 4, 8, 16, 32) if is_parted else (1, 2, 4, 8, 16, 32, 64))]
    registers, lanes = [*([0, step] for step in steps), lines[3]], [*([0, step] for step in threads), *lines[:3]]
    return gl.DistributedLinearLayout(registers, lanes, lines[4:], [], [128, size])


THREADS = constexpr(_by_line([], [1, 2], 4, False))


@gluon.constexpr_function
def _scale_words(tiles: int) -> gl.DistributedLinearLayout:
    """[tile, word], where row r of a 128x4 tile is word r % 32 * 4 + r // 32."""
    lanes = [[1, 0], [2, 0], [0, 4], [0, 8], [0, 16]]
    if tiles == 4:
        return gl.DistributedLinearLayout([[0, 32]], lanes, [[0, 64], [0, 1], [0, 2]], [], [4, 128])
    return gl.DistributedLinearLayout([[0, 32], [0, 2]], lanes, [[0, 64], [0, 1], [4, 0]], [], [8, 128])


class Span(NamedTuple):
    scales: Any
    codes: Any  # all of them in the arranged order, and the next step's in the plain one


@gluon.jit
def _thread() -> tensor:
    return gl.arange(0, 4, gl.SliceLayout(0, THREADS))[None, :]


@gluon.jit
def _load_scales(stage: shared_memory_descriptor, first_column: tensor, blocks: tensor, DTYPE: constexpr) -> gl.tuple:
    TILES: constexpr = stage.shape[1]
    words = stage.reshape([TILES, 128]).load(_scale_words(TILES))
    if TILES == 4:
        words = words.reshape(4, 32, 4).permute(2, 1, 0).reshape(LINES, 4)
    else:
        upper, lower = words.reshape(2, 4, 32, 2, 2).permute(0, 4, 2, 1, 3).reshape(LINES, 4, 2).split()
        # Each warpgroup has a span of its own, and both the same half of the tiles' rows.
        words = gl.where(first_column % 128 == 0, upper, lower)
        blocks -= gl.arange(0, LINES, gl.SliceLayout(1, THREADS))[:, None] // 64 * BLOCKS_IN_A_SPAN
    return widen_scales(gl.convert_layout(words, THREADS, assert_trivial=True), blocks - 4 * _thread(), DTYPE)


@gluon.jit
def _load_words(codes: shared_memory_descriptor, STEP_OF_SPAN: constexpr, FORM: constexpr) -> tensor:
    if FORM.is_arranged:
        words = codes.load(_by_line([1, 2, 4], [8, 16], 32, FORM.is_parted))
    else:
        words = codes.slice(STEP_OF_SPAN * 8, 8, 1).load(_by_line([1, 2, 4], [0, 0], 8, FORM.is_parted))
    if FORM.is_parted:
        words = words.reshape(2, LINES // 2, words.shape[1]).permute(1, 0, 2).reshape(LINES, words.shape[1])
    return words


@gluon.jit
def open_span(
    codes: shared_memory_descriptor,
    scales: shared_memory_descriptor,
    first_column: tensor,
    blocks: tensor,
    DTYPE: constexpr,
    FORM: constexpr,
) -> Span:
    """`blocks` remain from its start."""
    return Span(_load_scales(scales, first_column, blocks, DTYPE), _load_words(codes, 0, FORM))


@gluon.jit
def _plain_step(span: Span, STEP_OF_SPAN: constexpr, DTYPE: constexpr) -> gl.tuple:
    SHUFFLE: constexpr = "shfl.sync.idx.b32 $0, $1, $2, 0x1C1F, -1;"
    words, pairs = unstack(span.codes), ()
    for block in gl.static_range(4):
        if block % 2 == 0:
            operands = span.scales[block // 2], gl.to_tensor(STEP_OF_SPAN)
            scales = gl.inline_asm_elementwise(SHUFFLE, "=r,r,r", operands, gl.int32, False, 1)
        low = gl.convert_layout(words[2 * block], gl.SliceLayout(1, THREADS), assert_trivial=True)[:, None]
        high = gl.convert_layout(words[2 * block + 1], gl.SliceLayout(1, THREADS), assert_trivial=True)[:, None]
        pairs += widen_bytes(low, high, _thread(), scales, block % 2, DTYPE)
    return pairs


@gluon.jit
def _arranged_step(span: Span, STEP_OF_SPAN: constexpr, DTYPE: constexpr) -> gl.tuple:
    words, pairs = unstack(span.codes.reshape(LINES, 4, 8)), ()
    for i in gl.static_range(2):
        word = gl.convert_layout(words[2 * STEP_OF_SPAN + i], THREADS, assert_trivial=True)
        pairs += widen_word(word, span.scales[STEP_OF_SPAN // 2], STEP_OF_SPAN % 2, DTYPE)
    return pairs


@gluon.jit
def take_step(
    codes: shared_memory_descriptor, span: Span, STEP_OF_SPAN: constexpr, DTYPE: constexpr, FORM: constexpr
) -> tuple[gl.tuple, Span]:
    """One step's eight pairs of weights, and the span for the next."""
    if FORM.is_arranged:
        return _arranged_step(span, STEP_OF_SPAN, DTYPE), span
    else:
        if STEP_OF_SPAN > 0 and not FORM.reads_ahead:
            span = Span(span.scales, _load_words(codes, STEP_OF_SPAN, FORM))
        weights = _plain_step(span, STEP_OF_SPAN, DTYPE)
        if STEP_OF_SPAN < 3 and FORM.reads_ahead:
            span = Span(span.scales, _load_words(codes, STEP_OF_SPAN + 1, FORM))
        return weights, span
