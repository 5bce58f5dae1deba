"""Where the sequences of variable-length attention lie, and how they are cut into tiles.

The tokens before the first sequence and after the last count as two more sequences, which attend to nothing. Tiles are
aligned to their sequence's end, as the causal diagonal is, so only a sequence's first tile is partial and its first
*position* may be negative.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from .._runtime import unaligned, varying
from .calls import Call

LOG2E = tl.constexpr(1.4426950408889634)


class Sequences(NamedTuple):
    q_offsets: Any
    k_offsets: Any
    batch: Any
    total_q: Any
    total_k: Any
    causal: Any
    group: Any


def sequences_of(call: Call) -> Sequences:
    sequences = Sequences(
        q_offsets=unaligned(call.q_offsets),
        k_offsets=unaligned(call.k_offsets),
        batch=call.q_offsets.shape[0] - 1,
        total_q=call.q.shape[0],
        total_k=call.k.shape[0],
        causal=int(call.causal),
        group=call.q.shape[1] // call.k.shape[1],
    )
    # Specialising on these would recompile as batches and lengths change.
    return varying(sequences)


def most_tiles(call: Call, tokens: int, block: int) -> int:
    """Of one head, however the tokens are shared among the sequences."""
    return tokens // block + call.q_offsets.shape[0] + 1


class Sequence(NamedTuple):
    q_start: Any
    q_length: Any
    k_start: Any
    k_length: Any
    reach: Any  # the query at position p sees the keys up to p + reach


@triton.jit
def start_of(sequences: Sequences, number: tl.tensor, OF_KEYS: tl.constexpr) -> tl.tensor:
    """Sequence 0 is the tokens before the listed ones. Those beyond the last start at the tensor's end."""
    if OF_KEYS:
        offsets, total = sequences.k_offsets, sequences.total_k
    else:
        offsets, total = sequences.q_offsets, sequences.total_q
    listed = tl.minimum(tl.maximum(tl.load(offsets + tl.minimum(tl.maximum(number - 1, 0), sequences.batch)), 0), total)
    return tl.where(number == 0, 0, tl.where(number > sequences.batch + 1, total, listed))


@triton.jit
def sequence_at(sequences: Sequences, number: tl.tensor, span: tl.tensor, OF_KEYS: tl.constexpr) -> Sequence:
    """As a tile of `span` of its queries, or of its keys, sees it."""
    q_start, k_start = start_of(sequences, number, False), start_of(sequences, number, True)
    q_length = tl.maximum(start_of(sequences, number + 1, False) - q_start, 0)
    k_length = tl.maximum(start_of(sequences, number + 1, True) - k_start, 0)
    is_listed = (number > 0) & (number <= sequences.batch)
    if OF_KEYS:
        q_length = tl.where(is_listed, q_length, 0)
    else:
        k_length = tl.where(is_listed, k_length, 0)
    reach = tl.where(sequences.causal != 0, k_length - q_length, k_length + span)
    return Sequence(q_start, q_length, k_start, k_length, reach)


@triton.jit
def is_short(sequences: Sequences, number: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Whether it has at most so many queries and keys. One that is not listed must be empty."""
    queries = start_of(sequences, number + 1, False) - start_of(sequences, number, False)
    keys = start_of(sequences, number + 1, True) - start_of(sequences, number, True)
    return tl.maximum(queries, keys) <= tl.where((number > 0) & (number <= sequences.batch), size, 0)


@triton.jit
def keys_seen(sequence: Sequence, first: tl.tensor, span: tl.tensor) -> tl.tensor:
    """How many leading keys a tile of queries sees."""
    return tl.maximum(tl.minimum(first + span + sequence.reach, sequence.k_length), 0)


@triton.jit
def queries_seeing(sequence: Sequence, first: tl.tensor) -> tl.tensor:
    """How many trailing queries see a tile of keys."""
    return sequence.q_length - tl.maximum(first - sequence.reach, 0)
