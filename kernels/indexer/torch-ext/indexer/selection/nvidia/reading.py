"""Reading a row: a sample of it, and then the scores that clear a bar.

A *column* counts from the last multiple of 16 bytes before the row, so that four scores are one aligned load. A *bar*
is a key that a candidate must exceed.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run
from ..keys import NAN, bits_of
from .memory import WARP_COLUMNS, Thread, score_at, share_totals
from .search import find_border
from .threads import count_lanes, from_lane, keep_rolled, over_lanes, pure, run_if, store_four, sum_up_to_lane

NO_BAR = constexpr(NAN.value - 1)


class Row(NamedTuple):
    data: Any  # the address of column 0
    start: Any  # the column of position 0
    end: Any


@gluon.jit
def aligned_row(scores: tensor, length: tensor) -> Row:
    start = (scores.to(gl.int64).to(gl.int32) & 15) // (scores.dtype.element_ty.primitive_bitwidth // 8)
    return Row(scores - start, start, start + length)


@gluon.jit
def _load_scores(address: tensor) -> Any:
    """The bits of four float32."""
    DTYPE: constexpr = address.dtype.element_ty
    if DTYPE == gl.float32:
        FOUR: constexpr = "ld.global.L1::no_allocate.v4.b32 {$0, $1, $2, $3}, [$4];"
        return gl.inline_asm_elementwise(
            FOUR, "=r,=r,=r,=r,l", (address,), (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
        )
    else:
        TWO: constexpr = "ld.global.L1::no_allocate.v2.b32 {$0, $1}, [$2];"
        pairs, scores = gl.inline_asm_elementwise(TWO, "=r,=r,l", (address,), (gl.int32, gl.int32), False, 1), ()
        for i in gl.static_range(4):
            half = (pairs[i // 2] >> 16 * (i % 2)).to(gl.int16).to(DTYPE, bitcast=True)
            scores += (half.to(gl.float32).to(gl.int32, bitcast=True),)
        return scores


@gluon.jit
def _load_runs(row: Row, column: tensor, last: tensor) -> Any:
    """A thread's 32 scores. If `last` is given, the run at that column stands in for any later one."""
    scores = ()
    for j in gl.static_range(8):
        if last is None:
            scores += _load_scores(row.data + column + 128 * j)
        else:
            scores += _load_scores(row.data + gl.minimum(column + 128 * j, last))
    return scores


@gluon.jit
def _prefetch(thread: Thread, row: Row, column: tensor, stop: tensor, FORM: constexpr) -> None:
    """Start to bring a tile into L2."""
    SIZE: constexpr = row.data.dtype.element_ty.primitive_bitwidth // 8
    if FORM.is_hopper:
        first = column + WARP_COLUMNS * thread.warp
        size = gl.minimum(stop - first, WARP_COLUMNS) * SIZE + 15 & -16
        PTX: constexpr = "cp.async.bulk.prefetch.L2.global [$2], $3"
        run_if((thread.lane == 0) & (first < stop), PTX, "l,r", (row.data + first, size))
    else:
        first = column + 32 * thread.number
        run_if(first < stop, "prefetch.global.L2 [$2]", "l", (row.data + first,))


@gluon.jit
def estimate_bar(thread: Thread, row: Row, k: tensor, column: tensor, stop: tensor, FORM: constexpr) -> tensor:
    """A bar that somewhat more than k scores are likely to clear. It depends on nothing but the row and k.

    Meanwhile the tile at `column` begins to arrive.
    """
    THREADS: constexpr = 32 * gl.num_warps()
    count = FORM.samples * gl.minimum(gl.cdiv(row.end, 64 * FORM.samples), FORM.capacity // FORM.samples)
    # Two threads read eight neighbours, since scattered reads are slow. Each eight come from their own stretch of the
    # row, at an offset that follows no period. The first eight columns may lie before the row.
    eights = row.end // 8 - 1
    stretch = eights.to(gl.float32) * 8 / count.to(gl.float32)
    for first in range(0, count, FORM.samples):
        keep_rolled()
        samples = ()
        for i in gl.static_range(FORM.samples // (4 * THREADS)):
            nth = (first // 4 + i * THREADS + thread.number) >> 1
            offset = (nth * nth * 40503 >> 8 & 255).to(gl.float32) / 256
            chosen = gl.minimum(((nth.to(gl.float32) + offset) * stretch).to(gl.int32), eights - 1)
            samples += (_load_scores(row.data + (8 * (chosen + 1) + 4 * (thread.number & 1))),)
        if first == 0:
            _prefetch(thread, row, column, stop, FORM)
        for i in gl.static_range(len(samples)):
            store_four(score_at(thread, first + 4 * (i * THREADS + thread.number)), samples[i])
    # Five standard deviations, since neighbours are alike and a bar that is too high costs a second reading.
    expected = k.to(gl.float32) * count.to(gl.float32) / row.end.to(gl.float32)
    rank = gl.minimum((expected + 5 * gl.sqrt(expected)).to(gl.int32) + 4, count)
    border = find_border(thread, count, rank, rank >> 3)
    return border.high - border.span - 1


@gluon.jit
def _weigh_bytes(packed: tensor, WEIGHTS: constexpr, total: tensor) -> tensor:
    return pure("dp4a.u32.u32 $0, $1, $2, $3;", "=r,r,r,r", (packed, gl.to_tensor(WEIGHTS), total))


@gluon.jit
def _mark(row: Row, column: tensor, stop: tensor, scores: gl.tuple, bar: tensor) -> tensor:
    """Bit 4j + i says whether column `column + 128j + i` is within bounds, and clears the bar."""
    # The difference's sign, which is that of a positive NaN if there is none. This spares the integer units a step.
    SHIFT_IN: constexpr = "{ .reg .b32 d; sub.rn.f32 d, $2, $3; shf.l.wrap.b32 $0, d, $1, 1; }"
    marks, limit = gl.to_tensor(0), bits_of(bar)
    for i in gl.static_range(32):
        marks = pure(SHIFT_IN, "=r,r,r,r", (marks, limit, scores[i]))
    marks = gl.where(bar <= NAN, -1, pure("brev.b32 $0, $1;", "=r,r", (marks,)))
    left = gl.maximum(stop - column, 0)
    inside = 4 * (left >> 7) + gl.minimum(left & 127, 4)
    beyond = pure("shl.b32 $0, -1, $1;", "=r,r", (inside,))  # which, unlike <<, takes any count
    return marks & ~beyond & -1 << gl.minimum(gl.maximum(row.start - column, 0), 4)


@gluon.constexpr_function
def _appending(nth: int, capacity: int) -> str:
    """PTX that stores a run's marked scores. It takes an address, the marks, the first position and the run."""
    lines = [".reg .pred p; .reg .b32 at, mark, position; mov.b32 at, $1;"]
    for i in range(4):
        bit = 4 * nth + i
        lines += [
            f"and.b32 mark, $2, {1 << bit}; setp.ne.b32 p, mark, 0; add.s32 position, $3, {128 * nth + i};",
            f"@p st.shared.b32 [at], ${4 + i}; @p st.shared.b32 [at + {4 * capacity}], position;",
            # A predicated step would reuse the address's register, and so wait until the stores had read it.
            f"shr.u32 mark, mark, {bit - 2};" if bit >= 2 else f"shl.b32 mark, mark, {2 - bit};",
            "add.s32 at, at, mark;",
        ]
    return "{ " + " ".join(lines) + " }"


@gluon.jit
def append_tile(
    thread: Thread, row: Row, column: tensor, stop: tensor, bar: tensor, count: tensor, FORM: constexpr
) -> Any:
    """Append a tile's candidates, or those of as many warps as fit. Returns the column, the count, and if all fit."""
    WARPS: constexpr = gl.num_warps()
    first = column + WARP_COLUMNS * thread.warp
    own, zero = first + 4 * thread.lane, gl.to_tensor(0)
    # A thread has eight runs of four columns. A byte counts the candidates of a run: the even runs', and the odd ones'.
    marks, found, earlier, totals = zero, zero, (zero, zero), (zero, zero)
    if first + WARP_COLUMNS <= stop:
        scores = _load_runs(row, own, None)
    else:
        scores = _load_runs(row, own, stop - 1 & -4)
    if first < stop:
        _prefetch(thread, row, column + WARPS * WARP_COLUMNS, stop, FORM)
        marks = _mark(row, own, stop, scores, bar)
        pairs = marks - (marks >> 1 & 0x55555555)
        fours = (pairs & 0x33333333) + (pairs >> 2 & 0x33333333)
        even, odd = fours & 0x0F0F0F0F, fours >> 4 & 0x0F0F0F0F
        reached = sum_up_to_lane(even), sum_up_to_lane(odd)
        earlier, totals = (reached[0] - even, reached[1] - odd), (from_lane(reached[0], 31), from_lane(reached[1], 31))
        found = _weigh_bytes(totals[0], 0x01010101, _weigh_bytes(totals[1], 0x01010101, zero))

    before, added, by_warp = share_totals(thread, found)
    fitting = gl.to_tensor(WARPS)
    if count + added > FORM.capacity:
        fitting = count_lanes(count + sum_up_to_lane(by_warp) <= FORM.capacity)
        added = over_lanes("add", gl.where(thread.lane < fitting, by_warp, 0))

    if (thread.warp < fitting) & (found > 0):
        base = score_at(thread, count + before)
        for j in gl.static_range(8):
            address = _weigh_bytes(earlier[j % 2], 4 << 8 * (j // 2), base)
            base = _weigh_bytes(totals[j % 2], 4 << 8 * (j // 2), base)
            four = (scores[4 * j], scores[4 * j + 1], scores[4 * j + 2], scores[4 * j + 3])
            run(_appending(j, FORM.capacity), "=r,r,r,r,r,r,r,r", (address, marks, own - row.start) + four)
    return column + fitting * WARP_COLUMNS, count + added, fitting == WARPS
