"""The kernels of sparse prefill's gradients that both paths use; see `rounds`."""

import triton
import triton.language as tl

from .._runtime import Strided, address
from .rounds import KEY_BLOCK, LOG2E, Round, Task, find_task, read_slots, weights_at

# A program takes a *slab*: this many of the value's channels, and an eighth as many of the 64 that may follow them.
# A token's slabs are neighbours in the grid, so that they find each other's weights and slopes in L2.
SLAB = tl.constexpr(128)
SLABS = tl.constexpr(512 // 128)


@triton.jit(do_not_specialize=["indices", "index_stride", "topk", "lengths", "has_lengths", "s_kv", "parts"])
def order_indices(
    indices: tl.tensor,
    index_stride: tl.tensor,
    topk: tl.tensor,
    lengths: tl.tensor,
    has_lengths: tl.tensor,
    s_kv: tl.tensor,
    parts: tl.tensor,
    ordered: tl.tensor,
    counts: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """List and count a token's valid indices: those into the first of kv's equal parts, then the next, and so on."""
    token = tl.program_id(0).to(tl.int64)
    length = tl.minimum(tl.load(lengths + token, has_lengths != 0, topk), topk)
    count = 0
    for part in range(parts):
        low, high = s_kv.to(tl.int64) * part // parts, s_kv.to(tl.int64) * (part + 1) // parts
        for start in range(0, length, BLOCK):
            positions = start + tl.arange(0, BLOCK)
            slots = tl.load(indices + token * index_stride + positions, positions < length, -1)
            inside = (slots >= low) & (slots < high)
            tl.store(ordered + token * topk + count + tl.cumsum(inside.to(tl.int32), 0) - 1, slots, inside)
            count += tl.sum(inside.to(tl.int32))
    tl.store(counts + token, count)


@triton.jit(do_not_specialize=["sink", "has_sink", "line_count", "heads"])
def fill_coefficients(
    grad: tl.tensor,
    out: tl.tensor,
    lse: tl.tensor,
    lse_grad: tl.tensor,
    sink: tl.tensor,
    has_sink: tl.tensor,
    line_count: tl.tensor,
    heads: tl.tensor,
    coefficients: tl.tensor,
    sink_terms: tl.tensor,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """For each head of each token: what `read_coefficients` returns, and its term of the sink's gradient."""
    lines = tl.program_id(0).to(tl.int64) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    live = lines < line_count
    elements = lines[:, None] * 512 + tl.arange(0, 512)[None, :]
    grads, outs = tl.load(grad + elements, live[:, None], 0.0), tl.load(out + elements, live[:, None], 0.0)
    deltas = tl.sum(grads.to(tl.float32) * outs.to(tl.float32), 1)
    logs = tl.load(lse + lines, live, 0.0)
    keyless = logs == float("inf")
    excess = tl.where(keyless, 0.0, logs) - tl.load(sink + lines % heads, live & (has_sink != 0), float("-inf"))
    gates = tl.sigmoid(excess)
    offsets = tl.load(lse_grad + lines, live, 0.0) - gates * deltas
    tl.store(coefficients + 3 * lines, logs * LOG2E, live)
    tl.store(coefficients + 3 * lines + 1, gates, live)
    tl.store(coefficients + 3 * lines + 2, tl.where(keyless, 0.0, offsets), live)
    tl.store(sink_terms + lines, tl.where(keyless, 0.0, -tl.sigmoid(-excess) * deltas), live)


@triton.jit
def channels_of(slab: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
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
) -> None:
    task = find_task(current, tl.program_id(0) // SLABS, BLOCK_HEADS)
    channels, rope = channels_of(tl.program_id(0) % SLABS)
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
