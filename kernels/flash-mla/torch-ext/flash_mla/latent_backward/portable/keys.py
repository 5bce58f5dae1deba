"""kv's gradient from a round's weights and slopes; see `rounds`."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..gradients import SLABS, channels_of, tile_of
from ..rounds import KEY_BLOCK, Round, Task, find_task, in_pass, read_slots


@triton.jit
def _stream(task: Task, block: tl.tensor, end: tl.tensor, BLOCK_HEADS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """A block's weights and slopes, which must not push kv's gradient out of L2."""
    tile = tile_of(task, block, BLOCK_HEADS)
    weights = tl.load(tile, block < end, eviction_policy="evict_first")
    return weights, tl.load(tile + task.plane, block < end, eviction_policy="evict_first")


@triton.jit
def add_key_gradients(
    current: Round,
    scale: tl.tensor,
    q: Strided,
    grad: tl.tensor,
    dkv: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
) -> None:
    task = in_pass(find_task(current, tl.program_id(0) // SLABS, BLOCK_HEADS))
    channels, rope = channels_of(tl.program_id(0) % SLABS)
    head_ids = (task.first_head + tl.arange(0, BLOCK_HEADS)[:, None]).to(tl.int64)
    live, starts = head_ids < current.heads, address(q, (task.token, head_ids))
    queries = tl.load(starts + channels, live, 0.0, eviction_policy="evict_first")
    grads = tl.load(
        grad + (task.token * current.heads + head_ids) * 512 + channels, live, 0.0, eviction_policy="evict_first"
    )
    if HEAD_DIM == 576:
        rope_queries = tl.load(starts + rope, live, 0.0)
    end = tl.cdiv(task.count, KEY_BLOCK)
    weights, slopes = _stream(task, 0, end, BLOCK_HEADS)
    for block in range(end):
        slots = read_slots(task, block * KEY_BLOCK + tl.arange(0, KEY_BLOCK))[:, None]
        if HEAD_DIM == 576:
            rope_total = tl.dot(tl.trans(slopes), rope_queries) * scale
        total = tl.dot(tl.trans(weights), grads, tl.dot(tl.trans(slopes), queries) * scale)
        # The next block arrives while the atomics drain. Triton's own pipelining would drop the eviction policy.
        weights, slopes = _stream(task, block + 1, end, BLOCK_HEADS)
        targets = dkv + slots.to(tl.int64) * HEAD_DIM
        if HEAD_DIM == 576:
            tl.atomic_add(targets + rope, rope_total, slots >= 0, sem="relaxed")
        tl.atomic_add(targets + channels, total, slots >= 0, sem="relaxed")
