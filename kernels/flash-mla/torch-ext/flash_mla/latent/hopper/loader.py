"""The loader: one warpgroup that walks the program's segments and gathers their items."""

from typing import NamedTuple

import triton
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import opaque
from ..persistent.schedule import Place, Schedule, begin_segment, has_segment, next_place
from ..persistent.sources import Queries, Rows, count_blocks, key_rows, query_rows, read_indices, rope_rows, select
from ..persistent.variant import BY_TABLE
from .barriers import Gate
from .gather import copy_piece, copy_rows, finish_copies, hole_bits, loader_threads, prefetch_line, row_of
from .horizon import write_horizon
from .memory import (
    PANEL_BYTES,
    SLOTS,
    TAILS,
    Pipeline,
    barriers_address,
    panel_address,
    sliver_address,
    slot_address,
    write_word,
)
from .protocol import (
    KEYS,
    LOADED,
    QUERY,
    RELEASED,
    ROPE_LOADED,
    STOP,
    TAILS_LOADED,
    TAILS_READ,
    Item,
    adjacent_segment,
    arrive,
    arrive_after_copies,
    arrive_after_stores,
    first_item,
    first_segment,
    gate_of,
    shifted,
    wait,
    weight_buffer,
)
from .threads import afresh
from .widen import SCALES_PANEL, widen_rope

_IS_AFTER_3_6 = constexpr(not triton.__version__.startswith("3.6."))


class Cursor(NamedTuple):
    """The next item, and the one before it, whose RoPE channels are still to be copied if it has any."""

    item: Item
    previous_note: tensor
    previous_rows: Rows


@gluon.jit
def _when_released(barriers: tensor, cursor: Cursor) -> Gate:
    """By the last user of the next item's slot."""
    return gate_of(barriers, RELEASED, shifted(cursor.item, -SLOTS))


@gluon.jit
def _load_previous_rope(pipe: Pipeline, barriers: tensor, thread: tensor, cursor: Cursor, FORMAT: constexpr) -> None:
    """The item that last held the next slot also held the previous item's buffer of weights."""
    previous = shifted(cursor.item, -1)
    if cursor.previous_note >= KEYS:
        buffer, gate = panel_address(pipe, weight_buffer(previous)), _when_released(barriers, cursor)
        if FORMAT.rope_bits == 8:
            widen_rope(thread, cursor.previous_rows, buffer, gate, FORMAT)
        else:
            copy_rows(thread, cursor.previous_rows, buffer, gate, FORMAT.rope_start, 1)
    if cursor.previous_note >= QUERY:  # a query has no use for its barrier, but the phases must keep step
        if FORMAT.rope_bits == 8:
            arrive_after_stores(barriers, ROPE_LOADED, previous)
        else:
            arrive_after_copies(barriers, ROPE_LOADED, previous)


@gluon.jit
def _copy_codes(thread: tensor, rows: Rows, to_scales: tensor, slot: tensor, gate: Gate, FORMAT: constexpr) -> None:
    # RoPE channels that are part of the value go straight to their place.
    copy_rows(thread, rows, slot, gate, 0, FORMAT.code_bits // 2, FORMAT.rope_start if FORMAT.codes < 512 else 0)
    row = row_of(thread)
    scales = slot + SCALES_PANEL * PANEL_BYTES + row * 128 + (thread & 7) * 16
    if FORMAT.scale_bytes > 16:
        copy_piece(rows, to_scales.to(gl.int64) * 8 + (thread & 16), scales ^ (thread & 16), True, 16)
    elif FORMAT.scale_bytes > 0:
        copy_piece(rows, to_scales.to(gl.int64) * 8, scales, (thread & 16) == 0, FORMAT.scale_bytes)


@gluon.jit
def _load_item(
    pipe: Pipeline,
    scopes: gl.tuple,
    barriers: tensor,
    thread: tensor,
    cursor: Cursor,
    rows: Rows,
    to_scales: tensor,
    details: gl.tuple,
    note: tensor,
    KIND: constexpr,
    VARIANT: constexpr,
) -> Cursor:
    """A block's `details` are its horizon in dense decode, and where formats mix whether it is the extra cache's."""
    FORMAT: constexpr = VARIANT.format
    EXTRA: constexpr = VARIANT.extra_format
    thread = afresh(thread, cursor.item.slot)
    # RoPE is wanted sooner than the next item, unless that has yet to be widened. RoPE that the loader
    # itself widens would queue behind that item's copies.
    ROPE_FIRST: constexpr = not FORMAT.is_fp8 or KIND != KEYS or FORMAT.rope_bits == 8
    if VARIANT.has_rope and ROPE_FIRST:
        _load_previous_rope(pipe, barriers, thread, cursor, FORMAT)

    slot, gate = slot_address(pipe, cursor.item.slot), _when_released(barriers, cursor)
    if KIND == STOP:
        wait(barriers, RELEASED, shifted(cursor.item, -SLOTS))
    elif KIND == QUERY:
        copy_rows(thread, rows, slot, gate, 0, 7 if VARIANT.has_rope else 6)
    elif not FORMAT.is_fp8:
        copy_rows(thread, rows, slot, gate, 0, 8)
    elif VARIANT.mixes and details[0]:
        _copy_codes(thread, rows, to_scales, slot, gate, EXTRA)
    else:
        _copy_codes(thread, rows, to_scales, slot, gate, FORMAT)
    arrive_after_copies(barriers, LOADED, cursor.item)
    if KIND == KEYS and VARIANT.lookup == BY_TABLE:
        write_horizon(pipe.holes.index(cursor.item.slot), *details)
    elif KIND == KEYS:
        pipe.holes.index(cursor.item.slot).store(hole_bits(rows))
    if KIND == KEYS and VARIANT.mixes:
        write_word(pipe.are_extra[0], cursor.item.slot, details[0].to(gl.int32))
    write_word(pipe.notes, cursor.item.slot, note)
    arrive(barriers, LOADED, cursor.item)

    if VARIANT.has_rope and not ROPE_FIRST:
        _load_previous_rope(pipe, barriers, thread, cursor, FORMAT)
    if VARIANT.has_rope and FORMAT.scale_bytes == 0 and KIND == KEYS:
        rows = rope_rows(scopes[0], rows)
        prefetch_line(rows, FORMAT.rope_start)  # its RoPE will have no time for a trip beyond L2
    if KIND != KEYS:  # only keys' rows are used again, and a source that never changes needs no register
        rows = cursor.previous_rows
    return Cursor(shifted(cursor.item, 1), gl.to_tensor(note), rows)


@gluon.jit
def _batch_and_token(queries: Queries, query: tensor) -> gl.tuple:
    batch = (query.to(gl.uint32) // queries.tokens.to(gl.uint32)).to(gl.int32)
    return batch, query - batch * queries.tokens


@gluon.jit
def _heads_of(queries: Queries, thread: tensor, query: tensor) -> Rows:
    batch, token = _batch_and_token(queries, query)
    return query_rows(queries, row_of(thread), batch, token)


@gluon.jit
def _load_tails(
    pipe: Pipeline, barriers: tensor, thread: tensor, rows: Rows, segment: Item, VARIANT: constexpr
) -> None:
    gate = gate_of(barriers, TAILS_READ, adjacent_segment(segment))
    copy_rows(thread, rows, panel_address(pipe, opaque(TAILS)), gate, 2 * (448 if VARIANT.has_rope else 384), 2)
    if VARIANT.has_rope:
        to = sliver_address(pipe) + row_of(thread) * 32 + ((thread ^ thread << 2) & 16)
        copy_piece(rows, 2 * 432 + (thread & 16), to, True, 16)
    arrive_after_copies(barriers, TAILS_LOADED, segment)


@gluon.jit
def _afresh_if(WANTED: constexpr, value: tensor, cursor: Cursor) -> tensor:
    return afresh(value, cursor.item.slot) if WANTED else value


@gluon.jit
def load(
    pipe: Pipeline, queries: Queries, scopes: gl.tuple, schedule: Schedule, place: Place, VARIANT: constexpr
) -> None:
    FORMAT: constexpr = VARIANT.format
    barriers = barriers_address(pipe, VARIANT)
    thread = loader_threads()
    nowhere = Rows(scopes[0].cache.to(gl.int64), gl.zeros_like(thread).to(gl.uint32))
    cursor = Cursor(first_item(), gl.to_tensor(STOP), nowhere)
    segment = first_segment()
    # What follows from the thread and the query would be hoisted out of these loops, and then spilled.
    RECOMPUTES: constexpr = len(scopes) == 2 and _IS_AFTER_3_6
    while has_segment(schedule, place):
        thread = _afresh_if(RECOMPUTES, thread, cursor)
        batch, token = _batch_and_token(queries, _afresh_if(RECOMPUTES, place.query, cursor))
        first = place.first
        selection = select(scopes, batch, token, VARIANT)
        blocks = count_blocks(selection.kept)
        # Indices run two blocks ahead, and the first must not queue behind the query's copies.
        first_index = read_indices(scopes, selection, row_of(afresh(thread, cursor.item.slot)), first, VARIANT)
        last, target = begin_segment(schedule, place, blocks, queries.heads, VARIANT)
        index = read_indices(scopes, selection, row_of(afresh(thread, cursor.item.slot)), first + 1, VARIANT)
        heads = _heads_of(queries, afresh(thread, cursor.item.slot), place.query)
        cursor = _load_item(pipe, scopes, barriers, thread, cursor, heads, 0, 0, QUERY, QUERY, VARIANT)
        first_index = opaque(first_index).to(gl.uint32)  # awaited only now
        rows, to_scales = key_rows(scopes, selection, row_of(thread), first, first_index, VARIANT)

        for block in range(first, last):
            note = gl.where(block == last - 1, target, KEYS)
            details = (block >= selection.main_blocks,) if VARIANT.mixes else ()
            if VARIANT.lookup == BY_TABLE:
                details = (selection.kept[0] - 64 * block, scopes[0].causal_tokens, scopes[0].group)
            cursor = _load_item(pipe, scopes, barriers, thread, cursor, rows, to_scales, details, note, KEYS, VARIANT)
            # The tails wait for the previous segment's last scores; the keys need not. With two scopes, Triton 3.9
            # would peel the first block off the loop and spill.
            if (opaque(block) if len(scopes) == 2 else block) == first:
                fresh = afresh(thread, cursor.item.slot)
                # Scales leave no registers in which to keep the query's address.
                query = afresh(place.query, cursor.item.slot) if FORMAT.is_fp8 else place.query
                _load_tails(pipe, barriers, fresh, _heads_of(queries, fresh, query), segment, VARIANT)
            row = row_of(_afresh_if(RECOMPUTES, thread, cursor))
            rows, to_scales = key_rows(scopes, selection, row, block + 1, index, VARIANT)
            index = read_indices(scopes, selection, row_of(afresh(thread, cursor.item.slot)), block + 2, VARIANT)

        segment = adjacent_segment(segment)
        place = next_place(schedule, place, last, blocks, VARIANT)

    # Widening runs two items ahead, so it looks one past the first STOP.
    for _ in range(2 if FORMAT.is_fp8 else 1):
        cursor = _load_item(pipe, scopes, barriers, thread, cursor, nowhere, 0, 0, STOP, STOP, VARIANT)
    finish_copies()
