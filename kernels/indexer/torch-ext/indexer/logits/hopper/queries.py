"""What a warpgroup holds of its queries: their heads in shared memory, and the rest in each thread's registers."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided, address
from ..._runtime.ptx import opaque, run
from ..ranges import range_of
from .protocol import threads
from .schedule import Work, queries_of
from .team import CHANNELS


class Rows(NamedTuple):
    q: Strided
    weights: Strided
    out: Strided


class Queries(NamedTuple):
    """A thread's part of its query in each set."""

    weights: Any
    logits: Any  # the address of its first key's logit
    starts: Any  # its first key, less the thread's place in a tile
    counts: Any  # of its keys


@gluon.jit
def key_in_tile(thread: tensor, TEAM: constexpr) -> tensor:
    """The one whose logit a thread stores. With a query to itself, it also stores the eighth after that."""
    return (thread >> 1 & 48) + (thread >> 2 & 7) + (thread & 1) * (8 if TEAM.lanes > 1 else 0)


@gluon.jit
def heads_address(memory: tensor, warpgroup: tensor, group: tensor, SET: constexpr, TEAM: constexpr) -> tensor:
    """Consecutive groups take two buffers in turn."""
    number = (warpgroup * 2 + (group & 1)) * TEAM.sets + SET
    return memory + TEAM.heads_at + number * (TEAM.columns * CHANNELS)


@gluon.jit
def _token(first_token: tensor, thread: tensor, place: tensor, SET: constexpr, TEAM: constexpr) -> tensor:
    return first_token + ((thread >> 7) * TEAM.sets + SET) * (4 // TEAM.lanes) + place // TEAM.lanes


@gluon.jit
def start_copying_heads(memory: tensor, rows: Rows, work: Work, group: tensor, FORM: constexpr, TEAM: constexpr) -> None:
    """A head that is not there is zeros."""
    request, first_token = queries_of(work, group, FORM, TEAM)
    thread = opaque(threads())
    column, chunk = thread >> 3 & 15, thread & 7
    place = column >> 1 & 3
    head = place % TEAM.lanes * (TEAM.columns // 4) + (column >> 3) * 2 + (column & 1)
    for SET in gl.static_range(constexpr(TEAM.sets)):
        token = _token(first_token, thread, place, SET, TEAM)
        source = address(rows.q, (request, token, head)) + 16 * chunk
        target = heads_address(memory, thread >> 7, group, SET, TEAM) + CHANNELS * column + 16 * (chunk ^ column & 7)
        for step in gl.static_range(constexpr(TEAM.columns // 16)):
            size = gl.where((token < work.ranges.tokens) & (head + 4 * step < FORM.heads), 16, 0)
            copy = target + step * 16 * CHANNELS, source, size
            run("cp.async.cg.shared.global [$1], [$2], 16, $3;", "=r,r,l,r", copy)
            source += 4 * rows.q.strides[2].to(gl.int64)
        weight = (request, gl.minimum(token, work.ranges.tokens - 1), gl.minimum(head, FORM.heads - 1))
        run("prefetch.global.L2 [$1];", "=r,l", (address(rows.weights, weight),))


@gluon.jit
def _load_weights(rows: Rows, request: tensor, token: tensor, head: tensor, FORM: constexpr, TEAM: constexpr) -> gl.tuple:
    HEADS: constexpr = TEAM.columns // 4
    first, weights = address(rows.weights, (request, token, head)), ()
    for step in gl.static_range(HEADS):
        if TEAM.lanes * HEADS == FORM.heads:
            weights += (gl.load(first + step),)
        else:
            weights += (gl.load(first + step, head + step < FORM.heads, 0.0),)
    return weights


@gluon.jit
def load_queries(rows: Rows, work: Work, group: tensor, FORM: constexpr, TEAM: constexpr) -> Queries:
    request, first_token = queries_of(work, group, FORM, TEAM)
    thread = opaque(threads())
    lane = thread & TEAM.lanes - 1
    weights, logits, starts, counts = (), (), (), ()
    for SET in gl.static_range(constexpr(TEAM.sets)):
        token = _token(first_token, thread, thread & 3, SET, TEAM)
        readable = gl.minimum(token, work.ranges.tokens - 1)
        weights += (_load_weights(rows, request, readable, lane * (TEAM.columns // 4), FORM, TEAM),)
        start, end = range_of(work.ranges, request, token, lane < 2, FORM)
        logits += (address(rows.out, (request, token)) + (0 if FORM.shifts else start),)
        starts += (start - key_in_tile(thread, TEAM),)
        counts += ((end - start).to(gl.uint32),)
    return Queries(weights, logits, starts, counts)
