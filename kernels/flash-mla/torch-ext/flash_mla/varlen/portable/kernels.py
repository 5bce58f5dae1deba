"""Variable-length attention and its gradients. A program owns a tile of one head and steps through the other side.

Each gradient has one owner, so there are no atomics and runs repeat bitwise.
"""

import triton
import triton.language as tl

from ..._runtime import Strided
from ...latent.portable.softmax import weigh
from ..sequences import (
    LOG2E,
    Place,
    Tiling,
    count_heads,
    count_statistics,
    keys_seen,
    locate,
    queries_seeing,
)
from .pieces import add_weighted, contiguous, dot_rows, load_tile, store_tile, zero_tile


@triton.jit
def _visible(place: Place, query_positions: tl.tensor, key_positions: tl.tensor) -> tl.tensor:
    return (key_positions >= 0) & (key_positions <= query_positions + place.reach)


@triton.jit
def _load_statistics(
    statistics: tl.tensor, tiling: Tiling, place: Place, head: tl.tensor, positions: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    logs = statistics + 2 * head.to(tl.int64) * count_statistics(tiling) + place.statistics + positions
    return tl.load(logs, positions >= 0, float("inf")), tl.load(logs + count_statistics(tiling), positions >= 0, 0.0)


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
    place = locate(tiling, OWN, False)
    if place.first + OWN <= 0:
        return
    own, seen = place.first + tl.arange(0, OWN), keys_seen(place, OWN)
    queries = load_tile(q, place.head, place.q_start, own, KEYS)
    maximum, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    weighted = zero_tile(OWN, VALUES.lead, VALUES.tail)
    for passed in range(0, seen, STEP):
        positions = seen - passed - STEP + tl.arange(0, STEP)
        keys = load_tile(k, place.head // tiling.group, place.k_start, positions, KEYS)
        values = load_tile(v, place.head // tiling.group, place.k_start, positions, VALUES)
        visible = _visible(place, own[:, None], positions[None, :])
        weights, decay, maximum, total = weigh(maximum, total, dot_rows(queries, keys), scale, visible)
        decayed = ()
        for i in tl.static_range(len(weighted)):
            decayed += (weighted[i] * decay[:, None],)
        weighted = add_weighted(decayed, weights, values)

    total = tl.where(total == 0.0, 1.0, total)
    outputs = contiguous(out, count_heads(tiling), VALUES.dim)
    store_tile(outputs, place.head, place.q_start, own, weighted, 1.0 / total[:, None], VALUES.dim)
    tl.store(lse + place.head.to(tl.int64) * tiling.total_q + place.q_start + own, maximum + tl.log(total), own >= 0)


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
    place = locate(tiling, OWN, False)
    if place.first + OWN <= 0:
        return
    own, seen, heads = place.first + tl.arange(0, OWN), keys_seen(place, OWN), count_heads(tiling)
    queries = load_tile(q, place.head, place.q_start, own, KEYS)
    grads = load_tile(contiguous(grad, heads, VALUES.dim), place.head, place.q_start, own, VALUES)
    logs, deltas = _load_statistics(statistics, tiling, place, place.head, own[:, None])
    totals = zero_tile(OWN, KEYS.lead, KEYS.tail)
    for passed in range(0, seen, STEP):
        positions = seen - passed - STEP + tl.arange(0, STEP)
        keys = load_tile(k, place.head // tiling.group, place.k_start, positions, KEYS)
        values = load_tile(v, place.head // tiling.group, place.k_start, positions, VALUES)
        exponents = dot_rows(queries, keys) * (scale * LOG2E) - logs
        weights = tl.exp2(tl.where(_visible(place, own[:, None], positions[None, :]), exponents, float("-inf")))
        totals = add_weighted(totals, weights * (dot_rows(grads, values) - deltas), keys)
    store_tile(contiguous(dq, heads, KEYS.dim), place.head, place.q_start, own, totals, scale, KEYS.dim)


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
    """Scores are transposed: a row is a key."""
    place = locate(tiling, OWN, True)
    if place.first + OWN <= 0:
        return
    own, steps, kv_heads = place.first + tl.arange(0, OWN), tl.cdiv(queries_seeing(place), STEP), count_heads(tiling)
    keys = load_tile(k, place.head, place.k_start, own, KEYS)
    values = load_tile(v, place.head, place.k_start, own, VALUES)
    key_totals, value_totals = zero_tile(OWN, KEYS.lead, KEYS.tail), zero_tile(OWN, VALUES.lead, VALUES.tail)
    gradients = contiguous(grad, kv_heads * tiling.group, VALUES.dim)
    for step in range(tiling.group * steps):
        head = place.head * tiling.group + step // steps
        positions = place.q_length - (step % steps + 1) * STEP + tl.arange(0, STEP)
        queries = load_tile(q, head, place.q_start, positions, KEYS)
        grads = load_tile(gradients, head, place.q_start, positions, VALUES)
        logs, deltas = _load_statistics(statistics, tiling, place, head, positions[None, :])
        exponents = dot_rows(keys, queries) * (scale * LOG2E) - logs
        weights = tl.exp2(tl.where(_visible(place, positions[None, :], own[:, None]), exponents, float("-inf")))
        value_totals = add_weighted(value_totals, weights, grads)
        key_totals = add_weighted(key_totals, weights * (dot_rows(values, grads) - deltas), queries)
    store_tile(contiguous(dk, kv_heads, KEYS.dim), place.head, place.k_start, own, key_totals, scale, KEYS.dim)
    store_tile(contiguous(dv, kv_heads, VALUES.dim), place.head, place.k_start, own, value_totals, 1.0, VALUES.dim)
