"""Which *items* a program takes. An item is a tile of one side's rows, and a part of its loop over the other side.

Items are numbered by *tickets*, sequence after sequence. A program's first ticket is its own number, and it draws each
further one from a counter. Within a sequence, as many heads go together as keep the other side in L2, and of those the
longest tiles come first. No result depends on which program takes an item.

Only a finder, which is one warp, runs any of this.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from ..._runtime.ptx import run, running_sum
from ..sequences import Sequence, Sequences, is_short, keys_seen, queries_seeing, sequence_at, start_of
from .protocol import LANES, ROWS, Item

MOST_ITEMS = constexpr(2**25)  # so that 32 sequences' tickets add up within 32 bits, whatever the offsets hold


class Schedule(NamedTuple):
    sequences: Sequences
    units: Any  # the heads of the own side, or its packs of heads
    parts: Any
    cached_rows: Any  # how many rows of the other side L2 is to hold
    counter: Any  # zero at the start, or MOST_ITEMS if `short` has left nothing
    is_queued: Any  # if not, the counter is never touched, and programs take items in turn


class Cursor(NamedTuple):
    ticket: Any
    sequence: Any  # that holds the ticket
    before: Any  # the tickets of earlier sequences


@gluon.jit
def _quotient(dividend: tensor, divisor: tensor) -> tensor:
    """Of numbers that are not negative, which takes fewer instructions."""
    return (dividend.to(gl.uint32) // gl.to_tensor(divisor).to(gl.uint32)).to(gl.int32)


@gluon.jit
def _count_tiles(length: tensor, VARIANT: constexpr) -> tensor:
    SPAN: constexpr = VARIANT.readers * ROWS // VARIANT.pack
    return _quotient(length + (SPAN - 1), SPAN)


@gluon.jit
def _seek(schedule: Schedule, cursor: Cursor, VARIANT: constexpr) -> Cursor:
    """Move on to the ticket's sequence. Each lane looks at one."""
    ticket, sequence, before = cursor
    passed = gl.to_tensor(32)
    if VARIANT.short > 0:
        passed = gl.where(ticket < MOST_ITEMS, 32, 0)
    while (passed == 32) & (sequence <= schedule.sequences.batch + 1):
        numbers = sequence + gl.arange(0, 32, LANES)
        ends = start_of(schedule.sequences, numbers + 1, VARIANT.of_keys)
        lengths = gl.maximum(ends - start_of(schedule.sequences, numbers, VARIANT.of_keys), 0)
        if VARIANT.short > 0:
            lengths = gl.where(is_short(schedule.sequences, numbers, VARIANT.short), 0, lengths)
        counts = _count_tiles(lengths, VARIANT) * (schedule.units * schedule.parts)
        counts = gl.minimum(counts, MOST_ITEMS)
        is_passed = running_sum(counts) <= ticket - before
        passed = gl.sum(is_passed.to(gl.int32), 0)
        sequence += passed
        before += gl.sum(gl.where(is_passed, counts, 0), 0)
    return Cursor(ticket, sequence, before)


@gluon.jit
def prefetch_offsets(schedule: Schedule) -> None:
    """While the barriers are set up. L2 is coherent, so this may come before the wait for the launch before."""
    offsets = (schedule.sequences.q_offsets, schedule.sequences.k_offsets)
    run("{ prefetch.global.L2 [$1]; prefetch.global.L2 [$2]; mov.u32 $0, 0; }", "=r,l,l", offsets)


@gluon.jit
def first_cursor(schedule: Schedule, VARIANT: constexpr) -> Cursor:
    ticket = gl.program_id(0)
    if VARIANT.short > 0:
        gdc_wait()
        ticket += gl.load(schedule.counter, volatile=True) & MOST_ITEMS
    return _seek(schedule, Cursor(ticket, gl.to_tensor(0), gl.to_tensor(0)), VARIANT)


@gluon.jit
def next_cursor(schedule: Schedule, cursor: Cursor, VARIANT: constexpr) -> Cursor:
    drawn = cursor.ticket
    if schedule.is_queued != 0:
        if not VARIANT.of_keys:
            gdc_wait()  # for the counter's zero
        drawn = gl.atomic_add(schedule.counter, 1, sem="relaxed")
    return _seek(schedule, Cursor(drawn + gl.num_programs(0), cursor.sequence, cursor.before), VARIANT)


@gluon.jit
def has_item(schedule: Schedule, cursor: Cursor) -> tensor:
    return (cursor.sequence <= schedule.sequences.batch + 1) & (cursor.ticket < MOST_ITEMS)


@gluon.jit
def _order(
    schedule: Schedule, cursor: Cursor, sequence: Sequence, tiles: tensor, rows: tensor, sharers: tensor
) -> gl.tuple:
    """The ticket's unit, its tile's rank from the shortest, and its part. `sharers` units meet the same `rows`.

    Tickets count backwards, so that a last group of fewer units comes first, and a whole one ends the sequence.
    Divisions are most of a short item's cost here, so it skips those that it can.
    """
    each, together = tiles * schedule.parts, schedule.units
    number, first_unit = each * schedule.units - 1 - (cursor.ticket - cursor.before), gl.to_tensor(0)
    if rows.to(gl.int64) * schedule.units > schedule.cached_rows.to(gl.int64) * sharers:
        together = gl.maximum(_quotient(schedule.cached_rows, rows) * sharers, 1)
        if (schedule.sequences.causal != 0) & (2 * sequence.q_length > sequence.k_length):
            # A triangle's longest tiles end with the rest only if there are two tiles for each program.
            together = gl.maximum(together, _quotient(2 * gl.num_programs(0), each))
        first_unit = _quotient(number, each * together) * together
        number -= first_unit * each
        together = gl.minimum(together, schedule.units - first_unit)
    turn = _quotient(number, together)
    rank = turn
    if schedule.parts > 1:
        rank = _quotient(turn, schedule.parts)
    return first_unit + number - turn * together, rank, turn - rank * schedule.parts


@gluon.jit
def _share_of(steps: tensor, part: tensor, parts: tensor) -> gl.tuple:
    """A part's first step, and how many it has."""
    each = steps
    if parts > 1:
        each = _quotient(steps, parts)
    longer = steps - each * parts
    return part * each + gl.minimum(part, longer), each + (part < longer).to(gl.int32)


@gluon.jit
def query_item(schedule: Schedule, cursor: Cursor, VARIANT: constexpr) -> Item:
    """Its keys are met from the diagonal backwards."""
    SPAN: constexpr = VARIANT.readers * ROWS // VARIANT.pack
    sequence, group = sequence_at(schedule.sequences, cursor.sequence, SPAN, False), schedule.sequences.group
    tiles, packs = _count_tiles(sequence.q_length, VARIANT), _quotient(group + (VARIANT.pack - 1), VARIANT.pack)
    unit, rank, part = _order(schedule, cursor, sequence, tiles, sequence.k_length, packs)
    kv_head = _quotient(unit, packs)
    member, first = (unit - kv_head * packs) * VARIANT.pack, sequence.q_length - (tiles - rank) * SPAN
    seen = keys_seen(sequence, first, SPAN)
    skipped, steps = _share_of(_quotient(seen + (VARIANT.step - 1), VARIANT.step), part, schedule.parts)
    return Item(
        steps=gl.maximum(steps, VARIANT.fewest_steps),
        first=first,
        end=seen - skipped * VARIANT.step,
        reach=sequence.reach,
        head=kv_head * group + member,
        members=group - member,
        start=sequence.q_start,
        part=part,
        lap=steps,
        passed=gl.to_tensor(0),
        other_head=kv_head,
        other_start=sequence.k_start,
    )


@gluon.jit
def key_item(schedule: Schedule, cursor: Cursor, VARIANT: constexpr) -> Item:
    """It meets each query head of its group in a lap, from the last query backwards."""
    SPAN: constexpr = VARIANT.readers * ROWS
    sequence, group = sequence_at(schedule.sequences, cursor.sequence, SPAN, True), schedule.sequences.group
    tiles = _count_tiles(sequence.k_length, VARIANT)
    head, rank, part = _order(schedule, cursor, sequence, tiles, sequence.q_length * group, 1)
    first = sequence.k_length - (rank + 1) * SPAN
    lap = _quotient(queries_seeing(sequence, first) + (VARIANT.step - 1), VARIANT.step)
    skipped, steps = _share_of(lap * group, part, schedule.parts)
    member = _quotient(skipped, gl.maximum(lap, 1))
    return Item(
        steps=steps,
        first=first,
        end=sequence.q_length,
        reach=sequence.reach,
        head=head,
        members=gl.to_tensor(1),
        start=sequence.k_start,
        part=part,
        lap=lap,
        passed=skipped - member * lap,
        other_head=head * group + member,
        other_start=sequence.q_start,
    )


@gluon.jit
def clear_counter(counter: tensor) -> None:
    gdc_launch_dependents()
    gl.store(counter, 0)
