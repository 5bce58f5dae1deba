"""Exact selection among the candidates in the list. Each thread takes four neighbours at a time."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import run
from ..keys import INFINITY, bits_of, key_of
from .memory import BIN_BITS, BINS, HIGHEST, LOWEST, VERDICT, Thread, position_at, score_at, share_totals
from .threads import (
    count_lanes,
    from_lane,
    is_at_most,
    load,
    load_four,
    over_lanes,
    pure,
    run_if,
    store_four,
    store_if,
    sum_up_to_lane,
)

_ABSENT = constexpr(-(2**31))  # below every key


class Border(NamedTuple):
    """The keys from `high - span` to `high`, among which the wanted rank lies."""

    high: Any
    span: Any  # unsigned
    tied: Any  # how many keys it holds
    wanted: Any  # how many of those are within the rank


@gluon.jit
def _make_keys(thread: Thread, count: tensor) -> Any:
    """Turn the scores into keys, with `_ABSENT` up to a multiple of 128. Returns the lowest and the highest."""
    low, high = gl.to_tensor(INFINITY), gl.to_tensor(_ABSENT)
    sync_warps()
    for first in range(128 * thread.warp, count, 128 * gl.num_warps()):
        place = first + 4 * thread.lane
        scores, keys = load_four(score_at(thread, place)), ()
        for i in gl.static_range(4):
            keys += (gl.where(place + i < count, key_of(scores[i]), _ABSENT),)
            low, high = gl.where(place + i < count, gl.minimum(low, keys[i]), low), gl.maximum(high, keys[i])
        store_four(score_at(thread, place), keys)
    store_if(thread.lane == 0, thread.memory + LOWEST + 4 * thread.warp, over_lanes("min", low))
    store_if(thread.lane == 0, thread.memory + HIGHEST + 4 * thread.warp, over_lanes("max", high))
    sync_warps()
    slot = thread.memory + 4 * (thread.lane & gl.num_warps() - 1)
    return over_lanes("min", load(slot + LOWEST)), over_lanes("max", load(slot + HIGHEST))


@gluon.jit
def _find_bin(thread: Thread, wanted: tensor) -> None:
    """One warp finds the group of 32 bins, and then the bin, that holds a rank. It leaves the bins zero."""
    bins, lane, zero = thread.memory + BINS, thread.lane, gl.to_tensor(0)
    in_group = zero
    for i in gl.static_range(8):
        four = load_four(bins + 128 * lane + 16 * (lane & 7 ^ i))  # in an order that spreads over the banks
        in_group += four[0] + four[1] + four[2] + four[3]
    reached = sum_up_to_lane(in_group)
    group = count_lanes(reached < wanted)
    tied = load(bins + 128 * group + 4 * lane)
    wanted -= from_lane(reached - in_group, group) + sum_up_to_lane(tied) - tied
    verdict = (thread.memory + VERDICT, 32 * group + lane, tied, wanted)
    run_if((wanted > 0) & (wanted <= tied), "st.shared.v4.b32 [$2], {$3, $4, $5, $5}", "r,r,r,r", verdict)
    for i in gl.static_range(8):
        store_four(bins + 512 * i + 16 * lane, (zero, zero, zero, zero))


@gluon.jit
def find_border(thread: Thread, count: tensor, rank: tensor, slack: tensor) -> Border:
    """Narrow the keys' range around a rank from 1 to `count`, until at most `slack` lie beyond it or all are equal.

    The bins divide just the range that is left, so clustered scores take no more rounds than others, and at most four.
    """
    low, high = _make_keys(thread, count)
    span, tied, wanted = high - low, count, rank
    while (tied - wanted > slack) & (span != 0):
        shift = gl.maximum(32 - BIN_BITS - pure("clz.b32 $0, $1;", "=r,r", (span,)), 0)
        for first in range(128 * thread.warp, count, 128 * gl.num_warps()):
            keys = load_four(score_at(thread, first + 4 * thread.lane))
            for i in gl.static_range(4):
                depth = high - keys[i]
                # ptxas would make a branch of a predicate here. Lanes that add to one bin do so in one step.
                nth = gl.where(
                    is_at_most(depth, span), (depth.to(gl.uint32) >> shift.to(gl.uint32)).to(gl.int32), 2**BIN_BITS
                )
                run("red.shared.add.u32 [$1], 1;", "=r,r", (thread.memory + BINS + 4 * nth,))
        sync_warps()
        if thread.warp == 0:
            _find_bin(thread, wanted)
        sync_warps()
        found, tied, wanted, _ = load_four(thread.memory + VERDICT)
        high -= found << shift
        span = gl.minimum((span - (found << shift)).to(gl.uint32), ((1 << shift) - 1).to(gl.uint32)).to(gl.int32)
    return Border(high, span, tied, wanted)


@gluon.jit
def _load_keys(thread: Thread, first: tensor, count: tensor) -> Any:
    absent = gl.to_tensor(_ABSENT)
    keys = (absent, absent, absent, absent)
    if first + 128 * thread.warp < count:
        keys = load_four(score_at(thread, first + 4 * thread.number))
    return keys


@gluon.jit
def _count_marks(thread: Thread, marks: gl.tuple) -> Any:
    """How many of the four marks of earlier threads are set, and how many of all threads'."""
    own = marks[0].to(gl.int32) + marks[1].to(gl.int32) + marks[2].to(gl.int32) + marks[3].to(gl.int32)
    reached = sum_up_to_lane(own)
    before, total, _ = share_totals(thread, reached)
    return before + reached - own, total


@gluon.jit
def _drop_ties(thread: Thread, count: tensor, border: Border, prefers_high: tensor) -> None:
    """Make the border's keys absent, but for the first or the last that are wanted."""
    earlier = gl.where(prefers_high != 0, border.wanted - border.tied, 0)
    for first in range(0, count, 128 * gl.num_warps()):
        keys, are_tied = _load_keys(thread, first, count), ()
        for i in gl.static_range(4):
            are_tied += (keys[i] == border.high,)
        turn, total = _count_marks(thread, are_tied)
        for i in gl.static_range(4):
            loses = are_tied[i] & ~is_at_most(earlier + turn, border.wanted - 1)
            store_if(loses, score_at(thread, first + 4 * thread.number + i), gl.to_tensor(_ABSENT))
            turn += are_tied[i].to(gl.int32)
        earlier += total


@gluon.jit
def keep_best(
    thread: Thread, count: tensor, border: Border, prefers_high: tensor, keeps_scores: tensor, FORM: constexpr
) -> None:
    """After a search with no slack, move the candidates within its rank to the front of the list, in their order."""
    if border.tied > border.wanted:
        _drop_ties(thread, count, border, prefers_high)
    earlier = gl.to_tensor(0)
    for first in range(0, count, 128 * gl.num_warps()):
        keys, are_kept = _load_keys(thread, first, count), ()
        positions = load_four(position_at(thread, gl.minimum(first + 4 * thread.number, FORM.capacity - 4), FORM))
        for i in gl.static_range(4):
            are_kept += (keys[i] >= border.high - border.span,)
        # Its barriers also keep the writes below from overtaking those reads.
        before, total = _count_marks(thread, are_kept)
        addresses = (score_at(thread, earlier + before),)
        for i in gl.static_range(4):
            store_if(are_kept[i], addresses[i] + 4 * FORM.capacity, positions[i])
            addresses += (gl.where(are_kept[i], addresses[i] + 4, addresses[i]),)
        if keeps_scores:
            for i in gl.static_range(4):
                store_if(are_kept[i], addresses[i], bits_of(keys[i]))
        earlier += total
