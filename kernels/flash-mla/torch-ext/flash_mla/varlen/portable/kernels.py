"""Variable-length attention and its gradients. A program owns a tile of one side and steps through the other.

Each gradient has one owner, so there are no atomics and runs repeat bitwise. Only steps that hide something are masked.
"""

import triton
import triton.language as tl

from ..._runtime import Strided
from ..pieces import Rows, add_weighted, contiguous, dot_rows, load_tile, store_tile, zero_tile
from ..places import (
    Place,
    Tiling,
    count_heads,
    hide,
    hides_keys,
    locate,
    next_turn,
    own_part,
    queries_at,
    query_rows,
    share_of,
    turn_at,
)
from ..sequences import LOG2E, keys_seen, queries_seeing
from ..softmax import finish, split_scale, weigh
from ..statistics import load_statistics


@triton.jit
def _hide_edge(
    scores: tl.tensor,
    factor: tl.tensor,
    is_edge: tl.tensor,
    place: Place,
    queries: Rows,
    keys: Rows,
    OF_KEYS: tl.constexpr,
) -> tl.tensor:
    """At an edge, multiply the scores and `hide` some."""
    hidden = scores
    if is_edge:
        hidden = hide(scores * factor, place, queries, keys, OF_KEYS)
    # This compiles to nothing. But Triton looks for chained products outside branches only, and lays others out badly.
    return tl.where(is_edge, hidden, scores)


@triton.jit
def attend_queries(
    tiling: Tiling,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    place = locate(tiling, False)
    if place.first + tiling.span <= 0:
        return
    own, seen = query_rows(tiling, place, tl.arange(0, OWN)), keys_seen(place.sequence, place.first, tiling.span)
    queries, kv_head = load_tile(q, own, KEYS), place.head // tiling.sequences.group
    maximum, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    weighted = zero_tile(OWN, VALUES)
    early_scale, late_scale = split_scale(scale)
    begin, end = share_of(tl.cdiv(seen, STEP))
    for step in range(begin, end):
        first_key = seen - (step + 1) * STEP
        others = Rows(kv_head, place.sequence.k_start, first_key, tl.arange(0, STEP))
        keys, values = load_tile(k, others, KEYS), load_tile(v, others, VALUES)
        is_edge = hides_keys(place, first_key, STEP) | (scale <= 0)
        scores = _hide_edge(dot_rows(queries, keys), early_scale, is_edge, place, own, others, False)
        weights, maximum, total, weighted = weigh(scores, late_scale, maximum, total, weighted)
        weighted = add_weighted(weighted, weights, values)
    factor = finish(lse, tiling, own, maximum * late_scale, total)
    store_tile(own_part(out, tiling, tiling.sequences.total_q, VALUES.dim), own, weighted, factor, VALUES.dim)


@triton.jit
def differentiate_queries(
    tiling: Tiling,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    dq: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    place = locate(tiling, False)
    if place.first + tiling.span <= 0:
        return
    own, seen = query_rows(tiling, place, tl.arange(0, OWN)), keys_seen(place.sequence, place.first, tiling.span)
    queries, kv_head = load_tile(q, own, KEYS), place.head // tiling.sequences.group
    grads = load_tile(contiguous(grad, count_heads(tiling), VALUES.dim), own, VALUES)
    logs, deltas = load_statistics(statistics, tiling.sequences.total_q, own)
    totals = zero_tile(OWN, KEYS)
    begin, end = share_of(tl.cdiv(seen, STEP))
    for step in range(begin, end):
        first_key = seen - (step + 1) * STEP
        others = Rows(kv_head, place.sequence.k_start, first_key, tl.arange(0, STEP))
        keys, values = load_tile(k, others, KEYS), load_tile(v, others, VALUES)
        exponents = dot_rows(queries, keys) * (scale * LOG2E) - logs[:, None]
        is_edge = hides_keys(place, first_key, STEP)
        exponents = _hide_edge(exponents, 1.0, is_edge, place, own, others, False)
        totals = add_weighted(totals, tl.exp2(exponents) * (dot_rows(grads, values) - deltas[:, None]), keys)
    store_tile(own_part(dq, tiling, tiling.sequences.total_q, KEYS.dim), own, totals, scale, KEYS.dim)


@triton.jit
def differentiate_keys(
    tiling: Tiling,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    OWN: tl.constexpr,
    STEP: tl.constexpr,
) -> None:
    """Scores are transposed: a row is a key. One of `dk` and `dv` may be None."""
    place = locate(tiling, True)
    sequence, kv_head, first = place
    if first + OWN <= 0:
        return
    own, group = Rows(kv_head, sequence.k_start, first, tl.arange(0, OWN)), tiling.sequences.group
    keys, values = load_tile(k, own, KEYS), load_tile(v, own, VALUES)
    key_totals, value_totals = zero_tile(OWN, KEYS), zero_tile(OWN, VALUES)
    gradients = contiguous(grad, count_heads(tiling) * group, VALUES.dim)
    lap = tl.cdiv(queries_seeing(sequence, first), STEP)
    begin, end = share_of(lap * group)
    turn = turn_at(begin, lap)
    for _ in range(begin, end):
        others = queries_at(tiling, place, turn, tl.arange(0, STEP))
        queries, grads = load_tile(q, others, KEYS), load_tile(gradients, others, VALUES)
        logs, deltas = load_statistics(statistics, tiling.sequences.total_q, others)
        exponents = dot_rows(keys, queries) * (scale * LOG2E) - logs[None, :]
        is_edge = first + (OWN - 1) > others.first + sequence.reach
        weights = tl.exp2(_hide_edge(exponents, 1.0, is_edge, place, others, own, True))
        if dv is not None:
            value_totals = add_weighted(value_totals, weights, grads)
        if dk is not None:
            key_totals = add_weighted(key_totals, weights * (dot_rows(values, grads) - deltas[None, :]), queries)
        turn = next_turn(turn, lap)
    if dk is not None:
        store_tile(own_part(dk, tiling, tiling.sequences.total_k, KEYS.dim), own, key_totals, scale, KEYS.dim)
    if dv is not None:
        store_tile(own_part(dv, tiling, tiling.sequences.total_k, VALUES.dim), own, value_totals, 1.0, VALUES.dim)
