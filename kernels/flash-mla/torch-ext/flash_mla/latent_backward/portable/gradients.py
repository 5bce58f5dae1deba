"""Both gradients from a round's weights and slopes; see `rounds`."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..rounds import KEY_BLOCK, Round, Task, find_task, in_pass, read_slots, weights_at


@triton.jit
def channels_of(slab: tl.tensor, SLAB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A *slab* is so many of the value's channels, and an eighth as many of the 64 that may follow them."""
    return slab * SLAB + tl.arange(0, SLAB)[None, :], 512 + slab * (SLAB // 8) + tl.arange(0, SLAB // 8)[None, :]


@triton.jit
def tile_of(task: Task, block: tl.tensor, BLOCK_HEADS: tl.constexpr) -> tl.tensor:
    offsets = tl.arange(0, BLOCK_HEADS)[:, None] * KEY_BLOCK + tl.arange(0, KEY_BLOCK)[None, :]
    return weights_at(task, block) + offsets


@triton.jit
def store_query_gradient(
    current: Round,
    scale: tl.tensor,
    kv: Strided,
    dq: tl.tensor,
    HEAD_DIM: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    SLAB: tl.constexpr,
) -> None:
    """A token's slabs are neighbours in the grid, so that they find each other's slopes in L2."""
    SLABS: tl.constexpr = 512 // SLAB
    tile, slab = tl.program_id(0) // SLABS, tl.program_id(0) % SLABS
    task = find_task(current, tile, BLOCK_HEADS)
    channels, rope = channels_of(slab, SLAB)
    total = tl.zeros((BLOCK_HEADS, SLAB), tl.float32)
    rope_total = tl.zeros((BLOCK_HEADS, SLAB // 8), tl.float32)
    for block in range(tl.cdiv(task.count, KEY_BLOCK)):
        slots = read_slots(task, block * KEY_BLOCK + tl.arange(0, KEY_BLOCK))[:, None]
        slopes = tl.load(tile_of(task, block, BLOCK_HEADS) + task.plane)
        keys = address(kv, (slots,))
        total = tl.dot(slopes, tl.load(keys + channels, slots >= 0, 0.0), total)
        if HEAD_DIM == 576:
            rope_total = tl.dot(slopes, tl.load(keys + rope, slots >= 0, 0.0), rope_total)
    head_ids = task.first_head + tl.arange(0, BLOCK_HEADS)[:, None]
    targets = dq + (task.token * current.heads + head_ids) * HEAD_DIM
    tl.store(targets + channels, (total * scale).to(dq.dtype.element_ty), head_ids < current.heads)
    if HEAD_DIM == 576:
        tl.store(targets + rope, (rope_total * scale).to(dq.dtype.element_ty), head_ids < current.heads)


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
    SLAB: tl.constexpr,
) -> None:
    SLABS: tl.constexpr = 512 // SLAB
    task = in_pass(find_task(current, tl.program_id(0) // SLABS, BLOCK_HEADS), tl.program_id(2), tl.num_programs(2))
    channels, rope = channels_of(tl.program_id(0) % SLABS, SLAB)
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
