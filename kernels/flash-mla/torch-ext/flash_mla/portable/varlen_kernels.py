"""Variable-length attention and its gradients. A program owns a tile of one head and steps through the other side.

Each gradient has one owner, so there are no atomics and runs repeat bitwise.
"""

import triton
import triton.language as tl

from ..latent.portable.softmax import weigh
from ..shared.sequences import (
    GRID_ARGUMENTS,
    LOG2E,
    Grid,
    Place,
    count_heads,
    count_statistics,
    keys_seen,
    locate,
    queries_seeing,
)
from .pieces import Strided, add_weighted, contiguous, dot_rows, load_tile, store_tile, zero_tile


@triton.jit
def _visible(place: Place, query_positions: tl.tensor, key_positions: tl.tensor) -> tl.tensor:
    return (key_positions >= 0) & (key_positions <= query_positions + place.reach)


@triton.jit
def _load_statistics(
    statistics: tl.tensor, grid: Grid, place: Place, head: tl.tensor, positions: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    logs = statistics + 2 * head.to(tl.int64) * count_statistics(grid) + place.statistics + positions
    return tl.load(logs, positions >= 0, float("inf")), tl.load(logs + count_statistics(grid), positions >= 0, 0.0)


@triton.jit(do_not_specialize=GRID_ARGUMENTS)
def attend_queries(
    q_offsets: tl.tensor, k_offsets: tl.tensor, batch: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    causal: tl.tensor, together: tl.tensor, group: tl.tensor,
    q: Strided, k: Strided, v: Strided, scale: tl.tensor, out: tl.tensor, lse: tl.tensor,
    K_DIM: tl.constexpr, K_LEAD: tl.constexpr, K_TAIL: tl.constexpr,
    V_DIM: tl.constexpr, V_LEAD: tl.constexpr, V_TAIL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    grid = Grid(q_offsets, k_offsets, batch, total_q, total_k, causal, together, group)
    place = locate(grid, OWN, False)
    if place.first + OWN <= 0:
        return
    own, seen = place.first + tl.arange(0, OWN), keys_seen(place, OWN)
    queries = load_tile(q, place.head, place.q_start, own, K_DIM, K_LEAD, K_TAIL)
    maximum, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    weighted = zero_tile(OWN, V_LEAD, V_TAIL)
    for passed in range(0, seen, STEP):
        positions = seen - passed - STEP + tl.arange(0, STEP)
        keys = load_tile(k, place.head // group, place.k_start, positions, K_DIM, K_LEAD, K_TAIL)
        values = load_tile(v, place.head // group, place.k_start, positions, V_DIM, V_LEAD, V_TAIL)
        visible = _visible(place, own[:, None], positions[None, :])
        weights, decay, maximum, total = weigh(maximum, total, dot_rows(queries, keys), scale, visible)
        decayed = ()
        for i in tl.static_range(len(weighted)):
            decayed += (weighted[i] * decay[:, None],)
        weighted = add_weighted(decayed, weights, values)

    total = tl.where(total == 0.0, 1.0, total)
    outputs = contiguous(out, count_heads(grid), V_DIM)
    store_tile(outputs, place.head, place.q_start, own, weighted, 1.0 / total[:, None], V_DIM)
    tl.store(lse + place.head.to(tl.int64) * total_q + place.q_start + own, maximum + tl.log(total), own >= 0)


@triton.jit(do_not_specialize=GRID_ARGUMENTS)
def differentiate_queries(
    q_offsets: tl.tensor, k_offsets: tl.tensor, batch: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    causal: tl.tensor, together: tl.tensor, group: tl.tensor,
    q: Strided, k: Strided, v: Strided, scale: tl.tensor, grad: tl.tensor, statistics: tl.tensor, dq: tl.tensor,
    K_DIM: tl.constexpr, K_LEAD: tl.constexpr, K_TAIL: tl.constexpr,
    V_DIM: tl.constexpr, V_LEAD: tl.constexpr, V_TAIL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    grid = Grid(q_offsets, k_offsets, batch, total_q, total_k, causal, together, group)
    place = locate(grid, OWN, False)
    if place.first + OWN <= 0:
        return
    own, seen, heads = place.first + tl.arange(0, OWN), keys_seen(place, OWN), count_heads(grid)
    queries = load_tile(q, place.head, place.q_start, own, K_DIM, K_LEAD, K_TAIL)
    grads = load_tile(contiguous(grad, heads, V_DIM), place.head, place.q_start, own, V_DIM, V_LEAD, V_TAIL)
    logs, deltas = _load_statistics(statistics, grid, place, place.head, own[:, None])
    totals = zero_tile(OWN, K_LEAD, K_TAIL)
    for passed in range(0, seen, STEP):
        positions = seen - passed - STEP + tl.arange(0, STEP)
        keys = load_tile(k, place.head // group, place.k_start, positions, K_DIM, K_LEAD, K_TAIL)
        values = load_tile(v, place.head // group, place.k_start, positions, V_DIM, V_LEAD, V_TAIL)
        exponents = dot_rows(queries, keys) * (scale * LOG2E) - logs
        weights = tl.exp2(tl.where(_visible(place, own[:, None], positions[None, :]), exponents, float("-inf")))
        totals = add_weighted(totals, weights * (dot_rows(grads, values) - deltas), keys)
    store_tile(contiguous(dq, heads, K_DIM), place.head, place.q_start, own, totals, scale, K_DIM)


@triton.jit(do_not_specialize=GRID_ARGUMENTS)
def differentiate_keys(
    q_offsets: tl.tensor, k_offsets: tl.tensor, batch: tl.tensor, total_q: tl.tensor, total_k: tl.tensor,
    causal: tl.tensor, together: tl.tensor, group: tl.tensor,
    q: Strided, k: Strided, v: Strided, scale: tl.tensor,
    grad: tl.tensor, statistics: tl.tensor, dk: tl.tensor, dv: tl.tensor,
    K_DIM: tl.constexpr, K_LEAD: tl.constexpr, K_TAIL: tl.constexpr,
    V_DIM: tl.constexpr, V_LEAD: tl.constexpr, V_TAIL: tl.constexpr, OWN: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    """Scores are transposed: a row is a key."""
    grid = Grid(q_offsets, k_offsets, batch, total_q, total_k, causal, together, group)
    place = locate(grid, OWN, True)
    if place.first + OWN <= 0:
        return
    own, steps, kv_heads = place.first + tl.arange(0, OWN), tl.cdiv(queries_seeing(place), STEP), count_heads(grid)
    keys = load_tile(k, place.head, place.k_start, own, K_DIM, K_LEAD, K_TAIL)
    values = load_tile(v, place.head, place.k_start, own, V_DIM, V_LEAD, V_TAIL)
    key_totals, value_totals = zero_tile(OWN, K_LEAD, K_TAIL), zero_tile(OWN, V_LEAD, V_TAIL)
    gradients = contiguous(grad, kv_heads * group, V_DIM)
    for step in range(group * steps):
        head = place.head * group + step // steps
        positions = place.q_length - (step % steps + 1) * STEP + tl.arange(0, STEP)
        queries = load_tile(q, head, place.q_start, positions, K_DIM, K_LEAD, K_TAIL)
        grads = load_tile(gradients, head, place.q_start, positions, V_DIM, V_LEAD, V_TAIL)
        logs, deltas = _load_statistics(statistics, grid, place, head, positions[None, :])
        exponents = dot_rows(keys, queries) * (scale * LOG2E) - logs
        weights = tl.exp2(tl.where(_visible(place, positions[None, :], own[:, None]), exponents, float("-inf")))
        value_totals = add_weighted(value_totals, weights, grads)
        key_totals = add_weighted(key_totals, weights * (dot_rows(values, grads) - deltas), queries)
    store_tile(contiguous(dk, kv_heads, K_DIM), place.head, place.k_start, own, key_totals, scale, K_DIM)
    store_tile(contiguous(dv, kv_heads, V_DIM), place.head, place.k_start, own, value_totals, 1.0, V_DIM)
