"""Attention and its gradients for *short* sequences, whose queries and keys each fit one small tile.

They would fill little of a warpgroup's band, and cannot share one, since a NaN would cross between them. So many small
programs take one each. The kernels for longer sequences follow and pass them over.
"""

import triton
import triton.language as tl

from ..._runtime import Strided
from ..pieces import Rows, add_weighted, are_real, contiguous, dot_rows, load_tile, store_tile, zero_tile
from ..sequences import LOG2E, Sequence, Sequences, is_short, sequence_at
from ..statistics import COUNTERS, load_statistics
from .schedule import MOST_ITEMS

_SCANNED = tl.constexpr(256)


@triton.jit
def _start_counters(sequences: Sequences, counters: tl.tensor, SIZE: tl.constexpr) -> None:
    """Beyond every ticket if no sequence is left for the launches that follow, which then need not look for one."""
    if tl.program_id(0) == 0:
        are_left = tl.zeros((_SCANNED,), tl.int32)
        for first in range(0, sequences.batch + 2, _SCANNED):
            are_left |= (~is_short(sequences, first + tl.arange(0, _SCANNED), SIZE)).to(tl.int32)
        tl.store(counters + tl.arange(0, COUNTERS), tl.where(tl.max(are_left) > 0, 0, MOST_ITEMS))


@triton.jit
def _rows(head: tl.tensor, start: tl.tensor, length: tl.tensor, SIZE: tl.constexpr) -> Rows:
    return Rows(head, start, length - SIZE, tl.arange(0, SIZE))


@triton.jit
def _hidden(scores: tl.tensor, sequences: Sequences, keys: Rows) -> tl.tensor:
    """Both tiles end with their sequence, as the causal diagonal does."""
    is_seen = (keys.offsets[None, :] <= keys.offsets[:, None]) | (sequences.causal == 0)
    return tl.where(is_seen & are_real(keys)[None, :], scores, float("-inf"))


@triton.jit
def _fits(sequence: Sequence, SIZE: tl.constexpr) -> tl.tensor:
    return tl.maximum(sequence.q_length, sequence.k_length) <= SIZE


@triton.jit(do_not_specialize=["heads"])
def attend_short(
    sequences: Sequences,
    heads: tl.tensor,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tl.tensor,
    counters: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    _start_counters(sequences, counters, SIZE)
    sequence, head = sequence_at(sequences, 1 + tl.program_id(0) // heads, SIZE, False), tl.program_id(0) % heads
    if _fits(sequence, SIZE):
        own = _rows(head, sequence.q_start, sequence.q_length, SIZE)
        others = _rows(head // sequences.group, sequence.k_start, sequence.k_length, SIZE)
        queries, keys, values = load_tile(q, own, KEYS), load_tile(k, others, KEYS), load_tile(v, others, VALUES)
        scores = _hidden(dot_rows(queries, keys) * scale, sequences, others)
        maximum = tl.max(scores, 1)
        weights = tl.exp(scores - tl.where(maximum == float("-inf"), 0.0, maximum)[:, None])
        total = tl.sum(weights, 1)
        total = tl.where(total == 0.0, 1.0, total)
        weighted = add_weighted(zero_tile(SIZE, VALUES), weights, values)
        store_tile(contiguous(out, heads, VALUES.dim), own, weighted, 1.0 / total[:, None], VALUES.dim)
        lse += head.to(tl.int64) * sequences.total_q + own.start + own.first
        tl.store(lse + own.offsets, maximum + tl.log(total), are_real(own))


@triton.jit(do_not_specialize=["heads"])
def differentiate_short(
    sequences: Sequences,
    heads: tl.tensor,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tl.tensor,
    counters: tl.tensor,
    grad: tl.tensor,
    statistics: tl.tensor,
    dq: tl.tensor,
    dk: tl.tensor,
    dv: tl.tensor,
    KEYS: tl.constexpr,
    VALUES: tl.constexpr,
    SIZE: tl.constexpr,
) -> None:
    """`heads` counts those of the keys."""
    _start_counters(sequences, counters, SIZE)
    sequence, kv_head = sequence_at(sequences, 1 + tl.program_id(0) // heads, SIZE, False), tl.program_id(0) % heads
    if _fits(sequence, SIZE):
        others, q_heads = _rows(kv_head, sequence.k_start, sequence.k_length, SIZE), heads * sequences.group
        key_totals, value_totals = zero_tile(SIZE, KEYS), zero_tile(SIZE, VALUES)
        for member in range(sequences.group):
            own = _rows(kv_head * sequences.group + member, sequence.q_start, sequence.q_length, SIZE)
            queries, keys, values = load_tile(q, own, KEYS), load_tile(k, others, KEYS), load_tile(v, others, VALUES)
            grads = load_tile(contiguous(grad, q_heads, VALUES.dim), own, VALUES)
            logs, deltas = load_statistics(statistics, sequences.total_q, own)
            weights = tl.exp2(_hidden(dot_rows(queries, keys) * (scale * LOG2E) - logs[:, None], sequences, others))
            slopes = weights * (dot_rows(grads, values) - deltas[:, None])
            totals = add_weighted(zero_tile(SIZE, KEYS), slopes, keys)
            store_tile(contiguous(dq, q_heads, KEYS.dim), own, totals, scale, KEYS.dim)
            value_totals = add_weighted(value_totals, tl.trans(weights), grads)
            key_totals = add_weighted(key_totals, tl.trans(slopes), queries)
        store_tile(contiguous(dk, heads, KEYS.dim), others, key_totals, scale, KEYS.dim)
        store_tile(contiguous(dv, heads, VALUES.dim), others, value_totals, 1.0, VALUES.dim)
