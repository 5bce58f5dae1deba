"""Loading rows of queries, keys and values, as 32-bit words: LLVM would give narrower values a register each in a loop.

A lane loads *runs* of up to 16 bytes, and neighbouring lanes a *span* of a row. Narrow loads are several times slower,
so a row that is not aligned is loaded as the aligned runs that cover it, and shifted into place when it is used.
If a tensor's last run may pass the end of its memory, the rows that reach into it are read from a copy.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided, address
from ..._runtime.gluon import sync_warps
from .operands import count_along

LONGEST_ROW = constexpr(256)  # bytes


class Rows(NamedTuple):
    """How [warps, rows, words] are read."""

    layout: Any
    words: int
    size: int  # the bytes of a row that exist. Zeros follow
    alignment: int
    run: int = 0  # this and the next are for shifting, and `layout` is then a span's
    lanes: int = 0  # the bits of a lane's number that tell the runs of a span apart


class End(NamedTuple):
    last: Any  # the offset of the tensor's last element
    copy: Any  # room for the aligned 16 bytes that hold it, after the longest row


@gluon.jit
def read_end(source: Strided, end: End) -> tensor:
    last = (source.data + end.last + 1).to(gl.int64) - 1
    byte = (
        (last & -16) - LONGEST_ROW + gl.arange(0, 2 * LONGEST_ROW, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    )
    return gl.load(byte.to(gl.pointer_type(gl.uint8)), (byte >= source.data.to(gl.int64)) & (byte <= last), 0)


@gluon.jit
def copy_ends(ends: gl.tuple, last_rows: gl.tuple) -> None:
    """Every program writes the same bytes."""
    for i in gl.static_range(len(ends)):
        gl.store(ends[i].copy + gl.arange(0, 2 * LONGEST_ROW, last_rows[i].type.layout), last_rows[i])
    sync_warps()


@gluon.jit
def _load_words(source: Strided, place: gl.tuple, ROWS: constexpr) -> tensor:
    WORDS: constexpr = ROWS.words
    LAYOUT: constexpr = ROWS.layout
    ALIGNMENT: constexpr = ROWS.alignment
    word = count_along(2, WORDS, LAYOUT)
    start = address(Strided(source.data, source.strides[1:]), place[1:]).to(gl.pointer_type(gl.int32))
    pointers = (start + word).to(source.data.dtype) + place[0].to(gl.int64) * source.strides[0]
    if ALIGNMENT < 4:
        pointers = pointers.to(gl.pointer_type(gl.uint16))
        low, high = gl.load(pointers, 4 * word < ROWS.size, 0), gl.load(pointers + 1, 4 * word + 2 < ROWS.size, 0)
        return low.to(gl.int32) | high.to(gl.int32) << 16
    else:
        pointers = pointers.to(gl.pointer_type(gl.int32))
        pointers = gl.max_contiguous(gl.multiple_of(pointers, [ALIGNMENT, ALIGNMENT, ALIGNMENT]), [1, 1, WORDS])
        return gl.load(pointers) if ROWS.size == 4 * WORDS else gl.load(pointers, word < ROWS.size // 4, 0)


@gluon.constexpr_function
def _span_words(rows: Rows) -> int:
    return rows.run << bin(rows.lanes).count("1")


@gluon.jit
def _load_spans(source: Strided, end: End, place: gl.tuple, ROWS: constexpr) -> gl.tuple:
    """With one span more than the words need, and the bytes by which each row starts after its first run."""
    RUN: constexpr = 4 * ROWS.run
    SPAN: constexpr = _span_words(ROWS)
    LAYOUT: constexpr = ROWS.layout
    start = address(source, place).to(gl.int64)
    if end is not None:
        last_run = (source.data + end.last).to(gl.int64) & -16
        start += gl.where(start > last_run - ROWS.size, end.copy.to(gl.int64) + LONGEST_ROW - last_run, 0)
    offset, word = start.to(gl.int32) & RUN - 1, count_along(2, SPAN, LAYOUT)
    pointers, spans = (start & -RUN).to(gl.pointer_type(gl.int32)) + word, ()
    for first in gl.static_range(0, ROWS.words + SPAN, SPAN):
        runs = gl.multiple_of(pointers + first, [RUN, RUN, RUN])
        if ROWS.size >= 4 * (first + SPAN):
            spans += (gl.load(runs),)
        else:
            spans += (gl.load(runs, (first + word) // ROWS.run * RUN < offset + ROWS.size),)
    return spans, offset


@gluon.jit
def request_rows(source: Strided, end: End, place: gl.tuple, ROWS: constexpr) -> Any:
    """Start the loads. Only `words_of` waits for them."""
    return _load_spans(source, end, place, ROWS) if ROWS.run else _load_words(source, place, ROWS)


@gluon.constexpr_function
def _shifting(run: int, lanes: int) -> str:
    """Takes a lane's run, its run of the next span, and the offset. The row's next run is in the next lane."""
    ptx = [
        f".reg .b32 w<{2 * run}>, lane, next, bits; .reg .pred p; mov.u32 lane, %laneid",
        f"add.u32 next, lane, {lanes & -lanes}; lop3.b32 next, next, lane, {lanes}, 0xE4",
        f"and.b32 bits, lane, {lanes}; setp.eq.u32 p, bits, 0",
    ]
    for i in range(run):
        ptx += [f"mov.b32 w{i}, ${run + i}; selp.b32 bits, ${2 * run + i}, w{i}, p"]
        ptx += [f"shfl.sync.idx.b32 w{run + i}, bits, next, 31, -1"]
    for words in (2, 1) if run == 4 else (1,):
        ptx += [f"and.b32 bits, ${3 * run}, {4 * words}; setp.ne.u32 p, bits, 0"]
        ptx += [f"selp.b32 w{i}, w{i + words}, w{i}, p" for i in range(run + words)]
    ptx += [f"shl.b32 bits, ${3 * run}, 3"] + [f"shf.r.wrap.b32 ${i}, w{i}, w{i + 1}, bits" for i in range(run)]
    return "{ " + "; ".join(ptx) + "; }"


@gluon.constexpr_function
def _constraints(run: int) -> str:
    return ",".join(["=r"] * run + ["r"] * 3 * run)


@gluon.jit
def _shifted(spans: gl.tuple, offset: tensor, FIRST: constexpr, WORDS: constexpr, ROWS: constexpr) -> tensor:
    """WORDS of each row, from its FIRST."""
    SPAN: constexpr = spans[0].shape[2]
    RUN: constexpr = ROWS.run
    LAYOUT: constexpr = ROWS.layout
    if WORDS > SPAN:
        low = _shifted(spans, offset, FIRST, WORDS // 2, ROWS)
        high = _shifted(spans, offset, FIRST + WORDS // 2, WORDS // 2, ROWS)
        return gl.join(low, high).permute((0, 1, 3, 2)).reshape([low.shape[0], low.shape[1], WORDS])
    else:
        given = spans[FIRST // SPAN], spans[FIRST // SPAN + 1], offset
        words = gl.inline_asm_elementwise(_shifting(RUN, ROWS.lanes), _constraints(RUN), given, gl.int32, False, RUN)
        if ROWS.size < 4 * (FIRST + SPAN):
            left = ROWS.size - 4 * (FIRST + count_along(2, SPAN, LAYOUT))
            words &= gl.where(left >= 4, -1, gl.where(left > 0, (1 << 8 * (ROWS.size % 4)) - 1, 0))
        return words


@gluon.jit
def words_of(requested: "Any", ROWS: constexpr) -> tensor:
    return _shifted(requested[0], requested[1], 0, ROWS.words, ROWS) if ROWS.run else requested
