"""Variable-length attention and its gradients. A program owns a tile of one head and steps through the other side.

Each gradient has one owner, so there are no atomics and runs repeat bitwise.
"""

import triton
import triton.language as tl

from ..._runtime import Strided
from ...latent.portable.softmax import weigh
from ..sequences import LOG2E, Sequence, keys_seen, queries_seeing
from .pieces import add_weighted, contiguous, dot_rows, load_tile, store_tile, zero_tile
from .places import Tiling, count_heads, locate


@triton.jit
def _visible(sequence: Sequence, query_positions: tl.tensor, key_positions: tl.tensor) -> tl.tensor:
    return (key_positions >= 0) & (key_positions <= query_positions + sequence.reach)


@triton.jit
def _load_statistics(
    statistics: tl.tensor, tiling: Tiling, sequence: Sequence, head: tl.tensor, positions: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    total = tiling.sequences.total_q
    logs = statistics + 2 * head.to(tl.int64) * total + sequence.q_start + positions
    return tl.load(logs, positions >= 0, float("inf")), tl.load(logs + total, positions >= 0, 0.0)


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
    sequence, head, first = locate(tiling, OWN, False)
    if first + OWN <= 0:
        return
    own, seen = first + tl.arange(0, OWN), keys_seen(sequence, first, OWN)
    queries = load_tile(q, head, sequence.q_start, own, KEYS)
    maximum, total = tl.full((OWN,), float("-inf"), tl.float32), tl.zeros((OWN,), tl.float32)
    weighted = zero_tile(OWN, VALUES.lead, VALUES.tail)
    for passed in range(0, seen, STEP):
        positions = seen - passed - STEP + tl.arange(0, STEP)
        keys = load_tile(k, head // tiling.sequences.group, sequence.k_start, positions, KEYS)
        values = load_tile(v, head // tiling.sequences.group, sequence.k_start, positions, VALUES)
        visible = _visible(sequence, own[:, None], positions[None, :])
        weights, decay, maximum, total = weigh(maximum, total, dot_rows(queries, keys), scale, visible)
        decayed = ()
        for i in tl.static_range(len(weighted)):
            decayed += (weighted[i] * decay[:, None],)
        weighted = add_weighted(decayed, weights, values)

    total = tl.where(total == 0.0, 1.0, total)
    outputs = contiguous(out, count_heads(tiling), VALUES.dim)
    store_tile(outputs, head, sequence.q_start, own, weighted, 1.0 / total[:, None], VALUES.dim)
    lse += head.to(tl.int64) * tiling.sequences.total_q + sequence.q_start
    tl.store(lse + own, maximum + tl.log(total), own >= 0)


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
    sequence, head, first = locate(tiling, OWN, False)
    if first + OWN <= 0:
        return
    own, seen, heads = first + tl.arange(0, OWN), keys_seen(sequence, first, OWN), count_heads(tiling)
    queries = load_tile(q, head, sequence.q_start, own, KEYS)
    grads = load_tile(contiguous(grad, heads, VALUES.dim), head, sequence.q_start, own, VALUES)
    logs, deltas = _load_statistics(statistics, tiling, sequence, head, own[:, None])
    totals = zero_tile(OWN, KEYS.lead, KEYS.tail)
    for passed in range(0, seen, STEP):
        positions = seen - passed - STEP + tl.arange(0, STEP)
        keys = load_tile(k, head // tiling.sequences.group, sequence.k_start, positions, KEYS)
        values = load_tile(v, head // tiling.sequences.group, sequence.k_start, positions, VALUES)
        exponents = dot_rows(queries, keys) * (scale * LOG2E) - logs
        weights = tl.exp2(tl.where(_visible(sequence, own[:, None], positions[None, :]), exponents, float("-inf")))
        totals = add_weighted(totals, weights * (dot_rows(grads, values) - deltas), keys)
    store_tile(contiguous(dq, heads, KEYS.dim), head, sequence.q_start, own, totals, scale, KEYS.dim)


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
    sequence, kv_head, first = locate(tiling, OWN, True)
    if first + OWN <= 0:
        return
    own, steps, kv_heads = (
        first + tl.arange(0, OWN),
        tl.cdiv(queries_seeing(sequence, first), STEP),
        count_heads(tiling),
    )
    keys = load_tile(k, kv_head, sequence.k_start, own, KEYS)
    values = load_tile(v, kv_head, sequence.k_start, own, VALUES)
    key_totals, value_totals = zero_tile(OWN, KEYS.lead, KEYS.tail), zero_tile(OWN, VALUES.lead, VALUES.tail)
    gradients = contiguous(grad, kv_heads * tiling.sequences.group, VALUES.dim)
    for step in range(tiling.sequences.group * steps):
        head = kv_head * tiling.sequences.group + step // steps
        positions = sequence.q_length - (step % steps + 1) * STEP + tl.arange(0, STEP)
        queries = load_tile(q, head, sequence.q_start, positions, KEYS)
        grads = load_tile(gradients, head, sequence.q_start, positions, VALUES)
        logs, deltas = _load_statistics(statistics, tiling, sequence, head, positions[None, :])
        exponents = dot_rows(keys, queries) * (scale * LOG2E) - logs
        weights = tl.exp2(tl.where(_visible(sequence, positions[None, :], own[:, None]), exponents, float("-inf")))
        value_totals = add_weighted(value_totals, weights, grads)
        key_totals = add_weighted(key_totals, weights * (dot_rows(values, grads) - deltas), queries)
    store_tile(contiguous(dk, kv_heads, KEYS.dim), kv_head, sequence.k_start, own, key_totals, scale, KEYS.dim)
    store_tile(contiguous(dv, kv_heads, VALUES.dim), kv_head, sequence.k_start, own, value_totals, 1.0, VALUES.dim)
