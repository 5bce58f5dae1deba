"""What each thread holds of its queries, and where their heads lie."""

from typing import Any, NamedTuple

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided, address, varying
from ..._runtime.ptx import opaque
from ..ranges import range_of
from ..scoring import Scoring
from .schedule import Work, queries_of


class Rows(NamedTuple):
    q: Strided
    weights: Strided
    out: Strided

    @classmethod
    def of(cls, call: Scoring) -> "Rows":
        q, out = varying((Strided.of_rows(call.q.view(torch.uint8)), Strided.of_rows(call.out)))
        return cls(q, Strided(call.weights, (*varying(call.weights.strides[:2]), 1)), out)


class Queries(NamedTuple):
    """A thread's part of its query in each set."""

    weights: Any
    logits: Any  # the address of its first key's logit
    starts: Any  # its first key, less the thread's `own_key`
    counts: Any  # of its keys


@gluon.jit
def threads() -> tensor:
    """Each thread's number in its role."""
    return gl.arange(0, 32 * gl.num_warps(), gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))


@gluon.jit
def own_key(thread: tensor, TEAM: constexpr) -> tensor:
    """The row of a product whose logit a thread stores. With a query to itself, it also stores the eighth after."""
    warp = (thread & (TEAM.unit_threads - 1)) >> 5
    return 16 * warp + (thread >> 2 & 7) + (thread & 1) * (8 if TEAM.lanes > 1 else 0)


@gluon.jit
def token_at(first_token: tensor, thread: tensor, place: tensor, SET: constexpr, TEAM: constexpr) -> tensor:
    """The query of a place in the quads of this thread's unit."""
    unit = (thread.to(gl.uint32) // TEAM.unit_threads).to(gl.int32)
    return first_token + (unit * TEAM.sets + SET) * (4 // TEAM.lanes) + place // TEAM.lanes


@gluon.jit
def place_and_head(column: tensor, TEAM: constexpr) -> gl.tuple:
    place = column >> 1 & 3
    return place, place % TEAM.lanes * (TEAM.columns // 4) + (column >> 3) * 2 + (column & 1)


@gluon.jit
def _load_weights(
    rows: Rows, request: tensor, token: tensor, head: tensor, FORM: constexpr, TEAM: constexpr
) -> gl.tuple:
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
    lane = thread & (TEAM.lanes - 1)
    weights, logits, starts, counts = (), (), (), ()
    for SET in gl.static_range(constexpr(TEAM.sets)):
        token = token_at(first_token, thread, thread & 3, SET, TEAM)
        readable = gl.minimum(token, work.ranges.tokens - 1)
        weights += (_load_weights(rows, request, readable, lane * (TEAM.columns // 4), FORM, TEAM),)
        start, end = range_of(work.ranges, request, token, lane < 2, FORM)
        logits += (address(rows.out, (request, token)) + (0 if FORM.shifts else start),)
        starts += (start - own_key(thread, TEAM),)
        counts += ((end - start).to(gl.uint32),)
    return Queries(weights, logits, starts, counts)
