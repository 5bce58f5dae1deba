"""The scratch through which sparse prefill's gradients pass, a round of tokens at a time.

No multiprocessor can hold 128 heads' queries, their output gradients and their own gradient at once, and summing
kv's gradient over fewer heads would multiply the atomics. So one kernel leaves two numbers for each head and key, and
each gradient is then a plain matrix product with those.

With w = exp(score - lse) and the sink's gate g = sigmoid(lse - sink), a key's *weight* in the output is g * w. The
*slope* of the loss along its score is w * (g * dot(grad, value) + offset), where the offset is lse's own gradient
less g * dot(grad, out). Scratch is [tokens, blocks of keys, weights then slopes, padded heads, KEY_BLOCK]. Blocks
beyond a token's last key are neither written nor read, and the rest of that key's block is finite but meaningless.

Atomics run at half speed beyond L2. So each token's keys are first ordered by the part of kv that they lie in, and
programs that run together add to the same part of kv's gradient. A *pass* takes one share of every token's keys.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

LOG2E = tl.constexpr(1.4426950408889634)
KEY_BLOCK = tl.constexpr(64)


class Round(NamedTuple):
    """Pass it through `varying`, or each round would compile its own binaries."""

    first: Any  # token
    heads: Any
    padded_heads: Any
    blocks: Any  # the most that a token may have
    ordered: Any  # [s_q, blocks * KEY_BLOCK], from `order_indices`
    counts: Any
    scratch: Any


class Task(NamedTuple):
    """One token, and a tile of its heads."""

    token: Any
    first_head: Any
    slots: Any
    count: Any
    weights: Any  # of the first block and head
    plane: Any  # from weights to slopes, and from those to the next block


@triton.jit
def find_task(current: Round, tile: tl.tensor, BLOCK_HEADS: tl.constexpr) -> Task:
    head_tiles = current.padded_heads // BLOCK_HEADS
    in_round, first_head = (tile // head_tiles).to(tl.int64), tile % head_tiles * BLOCK_HEADS
    token, plane = current.first + in_round, current.padded_heads.to(tl.int64) * KEY_BLOCK
    weights = current.scratch + in_round * current.blocks * 2 * plane + first_head * KEY_BLOCK
    slots, count = current.ordered + token * current.blocks * KEY_BLOCK, tl.load(current.counts + token)
    return Task(token, first_head, slots, count, weights, plane)


@triton.jit
def read_slots(task: Task, positions: tl.tensor) -> tl.tensor:
    """Negative beyond the token's last key."""
    return tl.load(task.slots + positions, positions < task.count, -1)


@triton.jit
def in_pass(task: Task, number: tl.tensor, passes: tl.tensor) -> Task:
    """Each pass takes the next share of every token's blocks."""
    blocks = tl.cdiv(task.count, KEY_BLOCK)
    begin, end = blocks * number // passes, blocks * (number + 1) // passes
    count = tl.maximum(tl.minimum(task.count, end * KEY_BLOCK) - begin * KEY_BLOCK, 0)
    return Task(task.token, task.first_head, task.slots + begin * KEY_BLOCK, count, weights_at(task, begin), task.plane)


@triton.jit
def weights_at(task: Task, block: tl.tensor) -> tl.tensor:
    return task.weights + block * 2 * task.plane


@triton.jit
def weigh_pairs(
    dots: tl.tensor, products: tl.tensor, scale: tl.tensor, coefficients: tl.tuple
) -> tuple[tl.tensor, tl.tensor]:
    """Weights and slopes, from the keys' dot products with the queries and the values' with the gradients."""
    logs, gates, offsets = coefficients
    # No key's score is above lse, but that of a block's padding, which reads as zeros, may be.
    shares = tl.exp2(tl.minimum(dots * (scale * LOG2E) - logs, 0.0))
    return shares * gates, shares * (products * gates + offsets)
