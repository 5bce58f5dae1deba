"""A step's six metadata tensors in one launch. Program p fills block p of the sequences and block p of the tokens."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...portable.launch import await_inputs

_SEARCH_STEPS = tl.constexpr(9)
RAGGED_BLOCK = tl.constexpr(1 << _SEARCH_STEPS.value)


@triton.jit
def _store_sequences(
    outputs: tl.tuple, slots: Strided, sequence: tl.tensor, batch: tl.tensor, ends: tl.tensor, has_history: tl.tensor
) -> None:
    query_start_loc, has_initial_state, cache_mask, safe_idx, cu, _ = outputs
    is_sequence = sequence < batch
    slot = tl.load(address(slots, (sequence,)), is_sequence, 0)
    tl.store(query_start_loc + sequence, 0, sequence == 0)
    tl.store(query_start_loc + sequence + 1, ends, is_sequence)
    tl.store(cu + sequence, 0, sequence == 0)
    tl.store(cu + sequence + 1, ends, is_sequence)
    tl.store(has_initial_state + sequence, has_history, is_sequence)
    tl.store(cache_mask + sequence, has_history & (slot != -1), is_sequence)
    tl.store(safe_idx + sequence, tl.maximum(slot, 0), is_sequence)


@triton.jit(do_not_specialize=["batch", "tokens"])
def fill_uniform(
    slots: Strided,
    outputs: tl.tuple,
    batch: tl.tensor,
    tokens: tl.tensor,
    length: tl.tensor,
    BLOCK: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """Every sequence has `length` tokens, and a history."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    owner = tl.minimum(tl.where(length > 0, index // tl.maximum(length, 1), batch), batch - 1)
    await_inputs(OVERLAPS)
    _store_sequences(outputs, slots, index, batch, (index + 1) * length, tl.full([BLOCK], 1, tl.int1))
    tl.store(outputs[5] + index, owner, index < tokens)


@triton.jit(do_not_specialize=["batch", "tokens"])
def fill_ragged(
    slots: Strided,
    lengths: tl.tensor,
    seen: Strided,
    outputs: tl.tuple,
    batch: tl.tensor,
    tokens: tl.tensor,
    COUNTS_NEW: tl.constexpr,
    OVERLAPS: tl.constexpr,
) -> None:
    """A sequence has a history if it has `seen` any tokens, beyond its new ones if `COUNTS_NEW`.

    Every program adds up the lengths for itself, so that none waits for another.
    """
    lane = tl.arange(0, RAGGED_BLOCK)
    own_first = tl.program_id(0) * RAGGED_BLOCK
    token = own_first + lane
    # A token's sequence is the number of sequences that end at or before it.
    ended = tl.zeros([RAGGED_BLOCK], tl.int32)
    total = 0
    await_inputs(OVERLAPS)
    for first in range(0, tl.maximum(batch, 1), RAGGED_BLOCK):
        sequence = first + lane
        length = tl.load(lengths + sequence, sequence < batch, 0).to(tl.int32)
        ends = total + tl.cumsum(length, 0)
        if first == own_first:
            has_history = tl.full([RAGGED_BLOCK], 0, tl.int1)
            if seen is not None:
                has_history = tl.load(address(seen, (sequence,)), sequence < batch, 0) > (length if COUNTS_NEW else 0)
            _store_sequences(outputs, slots, sequence, batch, ends, has_history)
        next_total = total + tl.sum(length, 0)
        count = tl.zeros([RAGGED_BLOCK], tl.int32)
        if (total - own_first < RAGGED_BLOCK) & (next_total > own_first):
            for level in range(_SEARCH_STEPS):
                further = count + (RAGGED_BLOCK // 2 >> level)
                count = tl.where(tl.gather(ends, further - 1, 0) <= token, further, count)
        ended += tl.where(next_total <= token, RAGGED_BLOCK, count)
        total = next_total
    tl.store(outputs[5] + token, tl.minimum(ended, batch - 1), token < tokens)
