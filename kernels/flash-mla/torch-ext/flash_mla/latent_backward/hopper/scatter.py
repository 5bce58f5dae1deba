"""kv's gradient from a round's weights and slopes; see `rounds`.

A program has one slab of channels of one token's 128 heads. Its two warpgroups take turns with the blocks of keys,
so that one multiplies while the other's atomics drain. Each warp turns its 16 keys' sums into whole lines in shared
memory of its own, without the barriers that Gluon would add.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime import Strided
from ..._runtime.gluon import address_of, start_load, sync_warps
from ..._runtime.ptx import run, uniform
from ...latent.hopper.gather import finish_copies, row_of
from ...latent.hopper.memory import NARROW_PANELS, PANELS, VECTOR
from ...varlen.hopper.products import zero_tile
from ..gradients import SLAB, SLABS
from ..rounds import KEY_BLOCK, Round, Task, blocks_of_pass, find_task, read_slots
from .protocol import HEADS, THREADS, TILE_BYTES, await_tiles, fetch_tiles, initialise

ROPE = constexpr(SLAB.value // 8)

# A key's sums are staged as one row. Its padding avoids bank conflicts, and in a warpgroup's first row holds a barrier.
ROW_BYTES = constexpr(4 * (SLAB.value + ROPE.value + 8))
STAGING_BYTES = constexpr(2 * KEY_BLOCK.value * ROW_BYTES.value)


class Buffers(NamedTuple):
    """In order of falling size, which their addresses rely on."""

    staging: shared_memory_descriptor
    tiles: shared_memory_descriptor  # each warpgroup's weights and slopes
    queries: shared_memory_descriptor
    grads: shared_memory_descriptor
    rope: shared_memory_descriptor  # the queries'


@gluon.constexpr_function
def _row_atomics(head_dim: int) -> str:
    """Operands: the lane's key's slot, the warp's staged rows, and slot 0's slab and RoPE channels."""
    quads = ["{" + ", ".join(f"v{4 * i + k}" for k in range(4)) + "}" for i in range(18)]

    def add(key: str, quad: str) -> str:
        return (
            f"shfl.sync.idx.b32 slot, $1, {key}, 31, -1; setp.ge.s32 valid, slot, 0;"
            f"mad.wide.s32 to, slot, {4 * head_dim}, start; @valid red.global.add.v4.f32 [to], {quad};"
        )

    lines = [
        ".reg .pred valid; .reg .b32 lane, key, slot, from; .reg .b64 start, to; .reg .f32 v<72>; bar.warp.sync -1;",
        "mov.u32 lane, %laneid; mad.lo.u32 from, lane, 16, $2; mad.wide.u32 start, lane, 16, $3;",
        # Volatile, or ptxas would make each atomic wait for a load of its own.
        *(f"ld.volatile.shared.v4.f32 {quads[key]}, [from + {key * ROW_BYTES.value}];" for key in range(16)),
        *(add(str(key), quads[key]) for key in range(16)),
    ]
    if head_dim == 576:
        lines += [
            "shr.u32 key, lane, 2; and.b32 lane, lane, 3; mad.wide.u32 start, lane, 16, $4;",
            f"mad.lo.u32 from, lane, 16, $2; mad.lo.u32 from, key, {ROW_BYTES.value}, from;",
            f"ld.volatile.shared.v4.f32 {quads[16]}, [from + {4 * SLAB.value}];",
            f"ld.volatile.shared.v4.f32 {quads[17]}, [from + {4 * SLAB.value + 8 * ROW_BYTES.value}];",
            add("key", quads[16]),
            "add.u32 key, key, 8;",
            add("key", quads[17]),
        ]
    return "{\n" + "\n".join(lines) + "\n}"


class Share(NamedTuple):
    """A program's blocks of keys, and where the token's tiles start among the rows of scratch."""

    begin: tensor
    end: tensor
    first_row: tensor
    padded_heads: tensor


@gluon.jit
def _staging_of(buffers: Buffers, TURN: constexpr) -> tensor:
    return address_of(buffers.staging, 0) + TURN * (STAGING_BYTES // 2)


@gluon.jit
def _barrier_of(buffers: Buffers, TURN: constexpr) -> tensor:
    return _staging_of(buffers, TURN) + ROW_BYTES - 8


@gluon.jit
def _fetch(buffers: Buffers, share: Share, block: tensor, TURN: constexpr) -> None:
    tiles = address_of(buffers.tiles, STAGING_BYTES) + TURN * 2 * TILE_BYTES
    row = share.first_row + 2 * block * share.padded_heads
    fetch_tiles(_barrier_of(buffers, TURN), tiles, row, row + share.padded_heads, block < share.end)


@gluon.jit
def _stage(sums: tensor, start: tensor) -> None:
    row = gl.arange(0, KEY_BLOCK, gl.SliceLayout(1, sums.type.layout))[:, None]
    addresses = start + row * ROW_BYTES + 4 * gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :]
    gl.inline_asm_elementwise(
        "st.shared.v2.f32 [$4], {$2, $3};", "=r,=r,f,f,r,r", [sums, addresses], gl.int32, False, 2
    )


@gluon.jit
def _scatter(
    buffers: Buffers,
    task: Task,
    share: Share,
    slab: tensor,
    scale: tensor,
    dkv: tensor,
    HEAD_DIM: constexpr,
    TURN: constexpr,
) -> None:
    staging = _staging_of(buffers, TURN)
    weights, slopes = buffers.tiles.index(2 * TURN).permute((1, 0)), buffers.tiles.index(2 * TURN + 1).permute((1, 0))
    thread = gl.arange(0, 128, THREADS)
    own_rows = staging + thread // 32 * (16 * ROW_BYTES)
    targets = ((dkv + slab * SLAB).to(gl.int64), (dkv + 512 + slab * ROPE).to(gl.int64))
    begin = uniform(share.begin)
    for block in range(begin + TURN, uniform(share.end), 2):
        slots = read_slots(task, block * KEY_BLOCK + row_of(thread))
        await_tiles(_barrier_of(buffers, TURN), block - begin >> 1)
        pending = warpgroup_mma(slopes, buffers.queries, zero_tile(SLAB), use_acc=False, is_async=True)
        if HEAD_DIM == 576:
            pending_rope = warpgroup_mma(slopes, buffers.rope, zero_tile(ROPE), use_acc=False, is_async=True)
            sums, rope_sums = warpgroup_mma_wait(0, deps=[pending, pending_rope])
        else:
            sums = warpgroup_mma_wait(0, deps=[pending])
        sums = warpgroup_mma_wait(0, deps=[warpgroup_mma(weights, buffers.grads, sums * scale, is_async=True)])
        sync_warps()  # every warp has finished with the tiles
        _fetch(buffers, share, block + 2, TURN)

        _stage(sums, staging)
        if HEAD_DIM == 576:
            _stage(rope_sums * scale, staging + 4 * SLAB)
        run(_row_atomics(HEAD_DIM), "=r,r,r,l,l", (slots, own_rows, targets[0], targets[1]))


@gluon.jit
def _start_heads(buffer: shared_memory_descriptor, data: tensor, stride: tensor, first: tensor, heads: tensor) -> None:
    """`stride` counts 8 channels."""
    WIDTH: constexpr = buffer.shape[1]
    LAYOUT: constexpr = gl.BlockedLayout([1, 8], [256 // WIDTH, WIDTH // 8], [4, 1], [1, 0])
    head = first + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
    pointers = data + head.to(gl.int64) * stride * 8 + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    start_load(buffer, gl.multiple_of(pointers, [16, 16]), head < heads)


@gluon.jit
def scatter_slab(
    tiles: tensor_descriptor,
    current: Round,
    scale: tensor,
    q: Strided,
    grad: tensor,
    dkv: tensor,
    HEAD_DIM: constexpr,
) -> None:
    """Strides count 8 channels. `tiles` must come first: `fetch_tiles` finds it by its position."""
    DTYPE: constexpr = q.data.dtype.element_ty
    task, slab = find_task(current, gl.program_id(0) // SLABS, HEADS), gl.program_id(0) % SLABS
    begin, end = blocks_of_pass(task)
    if begin == end:
        return
    first_row = (task.weights.to(gl.int64) - current.scratch.to(gl.int64)) // (2 * KEY_BLOCK)
    share = Share(begin, end, first_row.to(gl.int32), current.padded_heads)
    buffers = Buffers(
        gl.allocate_shared_memory(gl.float32, [STAGING_BYTES // 4096, 1024], VECTOR),
        gl.allocate_shared_memory(DTYPE, [4, HEADS, KEY_BLOCK], PANELS),
        gl.allocate_shared_memory(DTYPE, [HEADS, SLAB], PANELS),
        gl.allocate_shared_memory(DTYPE, [HEADS, SLAB], PANELS),
        gl.allocate_shared_memory(DTYPE, [HEADS, ROPE], NARROW_PANELS),
    )
    for turn in gl.static_range(2):
        initialise(_barrier_of(buffers, turn))
    fence_async_shared()
    for turn in gl.static_range(2):
        _fetch(buffers, share, begin + turn, turn)
    queries, heads = q.data + task.token * q.strides[0] * 8, current.heads
    _start_heads(buffers.queries, queries + slab * SLAB, q.strides[1], task.first_head, heads)
    _start_heads(buffers.grads, grad + task.token * heads * 512 + slab * SLAB, 512 // 8, task.first_head, heads)
    if HEAD_DIM == 576:
        _start_heads(buffers.rope, queries + 512 + slab * ROPE, q.strides[1], task.first_head, heads)
    finish_copies()
    fence_async_shared()
    gl.warp_specialize(
        [
            (_scatter, (buffers, task, share, slab, scale, dkv, HEAD_DIM, 0)),
            (_scatter, (buffers, task, share, slab, scale, dkv, HEAD_DIM, 1)),
        ],
        [4],
        [168],
    )
    buffers.staging._keep_alive()  # only PTX uses it
