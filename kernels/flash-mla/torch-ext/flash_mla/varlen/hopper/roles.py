"""Starting a kernel's finder, loader and readers, and their way from item to item."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr
from triton.language.extra.cuda import gdc_wait

from ..._runtime.ptx import uniform
from .protocol import (
    ROWS,
    Notes,
    Rings,
    acquire,
    await_initialised,
    await_room,
    band_of,
    first_of_band,
    initialise,
    new_offers,
    open_item,
    pass_by,
    post,
    receive,
    release,
)
from .schedule import Schedule, first_cursor, has_item, key_item, next_cursor, query_item

_SHORT_ROWS = constexpr(128)


class Task(NamedTuple):
    """A reader's share of an item."""

    number: Any  # the item's, in the ring of notes
    band: Any  # in the own ring
    first: Any  # the band's first position
    end: Any  # of the other side's positions, in the first step
    taken: Any  # that step's number in the other rings
    steps: Any


@gluon.jit
def _find_items(offers: Notes, schedule: Schedule, VARIANT: constexpr) -> None:
    number, cursor = gl.to_tensor(0), first_cursor(schedule, VARIANT)
    while has_item(schedule, cursor):
        item = key_item(schedule, cursor, VARIANT) if VARIANT.of_keys else query_item(schedule, cursor, VARIANT)
        post(offers, number, item)
        number += 1
        await_room(offers, number)
        cursor = next_cursor(schedule, cursor, VARIANT)
    post(offers, number, (-1,))
    gdc_wait()  # whatever follows this launch then follows the one before it too


@gluon.jit
def _load(offers: Notes, rings: Rings, sources: gl.tuple, LOAD: constexpr, VARIANT: constexpr) -> None:
    number, taken = gl.to_tensor(0), gl.to_tensor(0)
    initialise(rings, VARIANT)
    item = receive(offers, number)
    while item.steps >= 0:
        # Finding an item takes as long as a short one does. But one that is drawn early may wait behind a long one
        # while other programs idle.
        is_short = item.steps <= _SHORT_ROWS // VARIANT.step
        if is_short:
            release(offers, number)
        open_item(rings, sources[0], number, item, VARIANT)
        LOAD(rings.others, sources[1:], item, taken, VARIANT)
        if not is_short:
            release(offers, number)
        number, taken = number + 1, taken + item.steps
        item = receive(offers, number)
    post(rings.notes, number, (-1,))


@gluon.jit
def _serve(rings: Rings, given: gl.tuple, TAKE: constexpr, READER: constexpr, VARIANT: constexpr) -> None:
    number, taken = gl.to_tensor(0), gl.to_tensor(0)
    await_initialised(rings)
    item = receive(rings.notes, number)
    while uniform(item.steps) >= 0:
        steps, first = uniform(item.steps), uniform(first_of_band(item, number, READER, VARIANT))
        band, last = band_of(number, READER, VARIANT), first + (ROWS // VARIANT.pack - 1)
        if last >= 0:
            hidden = 0
            if not VARIANT.of_keys and VARIANT.step < VARIANT.readers * ROWS // VARIANT.pack:
                # The first steps may hold only keys that later bands see.
                hidden = gl.maximum(item.end - 1 - item.reach - last, 0) // VARIANT.step
                hidden = uniform(gl.minimum(hidden, steps - VARIANT.fewest_steps))
                pass_by(rings.others, taken, hidden)
            end = uniform(item.end) - hidden * VARIANT.step
            TAKE(rings, given, item, Task(number, band, first, end, taken + hidden, steps - hidden), VARIANT)
        else:
            acquire(rings.own, band)
            release(rings.own, band)
            pass_by(rings.others, taken, steps)
        release(rings.notes, number)
        number, taken = number + 1, taken + steps
        item = receive(rings.notes, number)


@gluon.jit
def run_roles(
    rings: Rings, schedule: Schedule, LOAD: constexpr, sources: gl.tuple, TAKE: constexpr, given: gl.tuple,
    VARIANT: constexpr,
) -> None:  # fmt: skip
    """The first of `sources` fills the own ring, and LOAD fills an item's steps from the rest.

    A reader calls TAKE for each band that has rows.
    """
    offers = new_offers()
    REST: constexpr = VARIANT.other_registers
    if VARIANT.readers == 1:
        gl.warp_specialize(
            [
                (_serve, (rings, given, TAKE, 0, VARIANT)),
                (_load, (offers, rings, sources, LOAD, VARIANT)),
                (_find_items, (offers, schedule, VARIANT)),
            ],
            [1, 1],
            [REST, REST],
        )
    else:
        gl.warp_specialize(
            [
                (_serve, (rings, given, TAKE, 0, VARIANT)),
                (_serve, (rings, given, TAKE, 1, VARIANT)),
                (_load, (offers, rings, sources, LOAD, VARIANT)),
                (_find_items, (offers, schedule, VARIANT)),
            ],
            [4, 1, 1],
            [VARIANT.registers, REST, REST],
        )
