"""A batch-invariant call whose pieces may not all fit in scratch goes in rounds, which one small launch arranges.

The host knows only how long requests could be, so it launches rounds enough for that. The requests are dealt to as few
of those as their real lengths need, and the others find nothing to do.
"""

import functools

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Operand, Options, Plan, cdiv, varying
from ..._runtime.ptx import run, running_sum
from .pieces import piece_length, room_for
from .records import Attention, scopes_of, variant_of
from .schedule import Pieces, Round
from .sources import count_blocks, kept_keys

_AT_ONCE = constexpr(1024)


@gluon.jit
def _stored_pieces(
    scopes: gl.tuple, query: tensor, queries: tensor, tokens: tensor, most: tensor, VARIANT: constexpr
) -> tensor:
    """A query of one piece stores none."""
    blocks = count_blocks(kept_keys(scopes, gl.minimum(query, queries - 1) // tokens, VARIANT))
    pieces = gl.cdiv(blocks, piece_length(blocks, most))
    return gl.where((query < queries) & (pieces > 1), pieces, 0)


@gluon.jit
def arrange_rounds(
    scopes: gl.tuple,
    queries: tensor,
    tokens: tensor,
    most: tensor,
    room: tensor,
    bounds: tensor,
    places: tensor,
    merges: tensor,
    most_entries: tensor,
    VARIANT: constexpr,
    OVERLAPS: constexpr,
) -> None:
    """Each program arranges one round. See `Round` for what it writes."""
    if OVERLAPS:
        run("griddepcontrol.launch_dependents;", "=r", ())
    number, step = gl.program_id(0), gl.arange(0, _AT_ONCE, gl.BlockedLayout([4], [32], [8], [0]))
    total = gl.to_tensor(0)
    for first in range(0, queries, _AT_ONCE):
        total += gl.sum(_stored_pieces(scopes, first + step, queries, tokens, most, VARIANT), 0)
    needed = gl.maximum(gl.cdiv(total, room - most + 1), 1)
    quota = gl.maximum(gl.cdiv(total, needed), 1)

    start, stop, entries, pieces_before = 0, 0, 0, 0
    for first in range(0, queries, _AT_ONCE):
        query = first + step
        pieces = _stored_pieces(scopes, query, queries, tokens, most, VARIANT)
        place = pieces_before + running_sum(pieces) - pieces
        round_ = gl.where(query < queries, gl.minimum(place // quota, needed - 1), gl.num_programs(0))
        is_own = (round_ == number) & (pieces > 0)
        entry = merges + 3 * (number * most_entries + entries + running_sum(is_own.to(gl.int32)) - 1)
        gl.store(places + query, place - number * quota, round_ == number)
        gl.store(entry, query, is_own)
        gl.store(entry + 1, place - number * quota, is_own)
        gl.store(entry + 2, pieces - 1, is_own)
        start += gl.sum((round_ < number).to(gl.int32), 0)
        stop += gl.sum((round_ <= number).to(gl.int32), 0)
        entries += gl.sum(is_own.to(gl.int32), 0)
        pieces_before += gl.sum(pieces, 0)
    found = (start, stop, entries)
    for i in gl.static_range(3):
        gl.store(bounds + 4 * number + i, found[i])


def plan_rounds(
    plan: Plan, call: Attention, tokens: int, most: int, piece_bytes: int
) -> tuple[int, list[tuple[Operand, Pieces]]]:
    """How many pieces scratch must hold, and each round's `merges` and `Pieces`. A request has `tokens` queries."""
    queries, room = call.q.shape[0] * tokens, room_for(piece_bytes, most, plan.device)
    new_table = functools.partial(call.lse.new_empty, dtype=torch.int32)
    if queries * most <= room:
        return queries * most, [(new_table(queries, 3), Pieces(most))]
    # A round takes the queries that start within its quota, and must have room to finish the last.
    count, scopes = int(cdiv(queries * most, room - most + 1)), scopes_of(call)
    most_entries = 4 * cdiv(room, 8)  # each has two pieces or more; in fours, every round's are aligned alike
    bounds, places, merges = new_table(count, 4), new_table(queries), new_table(count, most_entries, 3)
    plan.launch(
        arrange_rounds,
        (count,),
        Options(warps=8),
        scopes=varying(scopes),
        queries=varying(queries),
        tokens=varying(tokens),
        most=varying(most),
        room=varying(room),
        bounds=bounds,
        places=places,
        merges=merges,
        most_entries=varying(most_entries),
        VARIANT=variant_of(call, scopes, splits=True),
        OVERLAPS=plan.device.overlaps,
    )
    # A merge gets programs for a round of the longest requests, and loops if it has more entries.
    return room, [(merges[i][: cdiv(room, most)], Pieces(most, (Round(bounds[i], places),))) for i in range(count)]
