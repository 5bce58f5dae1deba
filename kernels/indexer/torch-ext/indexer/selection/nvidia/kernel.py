"""Exact top-k that usually reads a row once.

A sample gives a bar. The scores that clear it go into a list in shared memory, in order of position, and a radix search
finds the best k of those. The sample decides only the time taken:

- Whenever the list fills, it is cut to its best k, the bar rises to the least of them, and the reading goes on.
- If the row ends with fewer than k in the list, it is read again with no bar.
- In a cluster each program reads a part, and the first takes over all lists. If they do not fit, it reads on by itself.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import address
from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import run
from ..rows import Pages, Results, Rows, locate, translate
from .cluster import join_lists, part_number, prepare_to_join
from .memory import WARP_COLUMNS, Thread, allocate, position_at, this_thread
from .reading import NO_BAR, Row, aligned_row, append_tile, estimate_bar
from .search import find_border, keep_best
from .threads import keep_rolled, load, run_if


@gluon.jit
def _list_best(thread: Thread, row: Row, results: Results, part: tensor, is_long: tensor, FORM: constexpr) -> None:
    """Leave the best k positions, of a row that has more, in the first part's list."""
    k, zero = results.k, gl.to_tensor(0)
    column, stop, count, bar = zero, row.end, zero, gl.to_tensor(NO_BAR)
    if is_long:
        if FORM.parts > 1:
            prepare_to_join(thread)
            share = gl.cdiv(row.end, FORM.parts * WARP_COLUMNS) * WARP_COLUMNS
            column, stop = part * share, gl.minimum(part * share + share, row.end)
        bar = estimate_bar(thread, row, k, column, stop, FORM)

    must_join, is_done = is_long & (FORM.parts > 1), gl.to_tensor(False)
    while not is_done:
        has_room = gl.to_tensor(True)
        while has_room & (column < stop):
            column, count, has_room = append_tile(thread, row, column, stop, bar, count, FORM)
        if has_room & must_join:
            if FORM.parts > 1:
                have_joined, total = join_lists(thread, part, count, FORM)
                column, count = gl.where(have_joined, row.end, stop), gl.where(have_joined, total, count)
                stop, must_join, is_done = row.end, gl.to_tensor(False), part > 0
        elif count < k:
            column, count, bar = zero, zero, gl.to_tensor(NO_BAR)
        else:
            border = find_border(thread, count, k, zero)
            keep_best(thread, count, border, results.prefers_high, not has_room, FORM)
            # A later score that equals the least of these wins only if high positions do.
            count, bar, is_done = k, border.high - border.span - results.prefers_high, has_room


@gluon.jit
def _write_results(
    thread: Thread, results: Results, number: tensor, length: tensor, pages: Pages, origin: gl.tuple, FORM: constexpr
) -> None:
    THREADS: constexpr = 32 * gl.num_warps()
    AT_ONCE: constexpr = 2 if THREADS > 512 else 4  # loads from the table
    STORE: constexpr = "st.global.b32 [$2], $3"
    sync_warps()
    for first in range(32 * thread.warp, results.k, AT_ONCE * THREADS):
        keep_rolled()
        translated, positions = (), ()
        for i in gl.static_range(AT_ONCE):
            place = first + i * THREADS + thread.lane
            listed = load(position_at(thread, gl.minimum(place, FORM.capacity - 1), FORM))
            position, is_chosen = gl.where(length > results.k, listed, place), place < gl.minimum(length, results.k)
            translated += (translate(position, is_chosen, pages, origin),)
            positions += (gl.where(is_chosen, position, -1),)
        for i in gl.static_range(AT_ONCE):
            place = first + i * THREADS + thread.lane
            run_if(place < results.k, STORE, "l,r", (address(results.out, (number, place)), translated[i]))
            if results.positions is not None:
                run_if(place < results.k, STORE, "l,r", (address(results.positions, (number, place)), positions[i]))


@gluon.jit
def _prefetch_table(thread: Thread, pages: Pages, origin: gl.tuple, length: tensor) -> None:
    """As much as one sector for each thread holds, which is usually all, unless pages are single tokens."""
    page = origin[0] // pages.size + 8 * thread.number
    entry = origin[1] + page.to(gl.int64) * pages.table.strides[1]
    run_if(
        (length > 0) & (page.to(gl.int64) * pages.size < origin[0] + length), "prefetch.global.L2 [$2]", "l", (entry,)
    )


@gluon.jit
def select_by_sample(rows: Rows, pages: Pages, results: Results, COUNTING: constexpr, FORM: constexpr) -> None:
    buffer = allocate(FORM)
    thread, number = this_thread(buffer), gl.program_id(0)
    part = part_number() if FORM.parts > 1 else gl.to_tensor(0)
    if FORM.is_hopper:
        run("griddepcontrol.wait;", "=r,~{memory}", ())
    scores, length, origin = locate(rows, pages, number, COUNTING)
    if pages.table is not None:
        _prefetch_table(thread, pages, origin, length)
    # A shorter row goes into the list whole.
    is_long = length > gl.minimum(2 * results.k + 2048, FORM.capacity)
    if (length > results.k) & (is_long | (part == 0)):
        _list_best(thread, aligned_row(scores, length), results, part, is_long, FORM)
    if part == 0:
        _write_results(thread, results, number, length, pages, origin, FORM)
    buffer._keep_alive()
