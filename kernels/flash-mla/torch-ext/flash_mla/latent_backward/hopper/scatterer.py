"""The role that multiplies out half of the channels of kv's gradient, and adds them by atomics.

The products are transposed, so that the output's gradients can stay in registers: shared memory has room only for the
queries. A piece's channels are shuffled so that each thread is left runs of four, and each warp whole lines.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..._runtime import Strided
from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import opaque, uniform
from ..rounds import KEY_BLOCK, Round, find_task, in_pass
from .protocol import Stage, Tiles, await_tiles, await_turn, end_turn, release_tiles

PIECE = constexpr(128)
ROPE_PANELS = constexpr(gl.NVMMASharedLayout(64, 16, rank=2))

# Heads in one product with the gradients. Triton 3.9 copies a product's operand, and registers have room for no more.
_SLICE = constexpr(32)
_SUMS = constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_ROPE_SUMS = constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 32, 16]))
# L2 adds whole lines faster than halves, which is worth an exchange between lanes.
_ROPE_RUNS = constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [1, 0], [8, 0]], [[0, 4], [0, 8], [0, 16], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 32]
    )
)


class Work(NamedTuple):
    """An *item* is one pass over a tile of one token's heads."""

    current: Round
    tiles: Any
    passes: Any


@gluon.jit
def item_at(work: Work, item: tensor, HEADS: constexpr) -> gl.tuple:
    """Its task, and how many blocks that has."""
    task = in_pass(find_task(work.current, item % work.tiles, HEADS), item // work.tiles, work.passes)
    return task, uniform(gl.cdiv(task.count, KEY_BLOCK))


@gluon.constexpr_function
def _runs(rows: int) -> gl.DistributedLinearLayout:
    """Of a piece's channels for so many heads or keys: what a product's operand or result is, once unshuffled."""
    registers = [[0, 1], [0, 2], [1, 0], *([1 << bit, 0] for bit in range(3, rows.bit_length() - 1))]
    lanes = [[2, 0], [4, 0], [0, 4], [0, 8], [0, 16]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 32], [0, 64]], [], [rows, PIECE.value])


@gluon.constexpr_function
def _lines(width: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 32], [1024 // width, width // 32], [4, 1], [1, 0])


@gluon.jit
def _load_heads(
    data: tensor, stride: tensor, heads: tensor, HEADS: constexpr, WIDTH: constexpr, LAYOUT: constexpr
) -> tensor:
    """`stride` counts 8 channels."""
    head = gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
    pointers = data + head.to(gl.int64) * stride * 8 + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(gl.multiple_of(pointers, [16, 16]), head < heads, 0.0)


@gluon.jit
def _shuffled(x: tensor) -> tensor:
    return x.reshape([x.shape[0], 4, 8, 2, 2]).permute((0, 3, 1, 4, 2)).reshape([x.shape[0], PIECE])


@gluon.jit
def _store_queries(queries: gl.tuple, own: tensor, stride: tensor, heads: tensor, HALF: constexpr) -> None:
    HEADS: constexpr = queries[0].shape[1]
    pieces = ()
    for i in gl.static_range(2 * HALF, 2 * HALF + 2):
        pieces += (_load_heads(own + i * PIECE, stride, heads, HEADS, PIECE, _lines(PIECE)),)
    if len(queries) == 2:
        rope = _load_heads(own + 512 + 32 * HALF, stride, heads, HEADS, 32, _lines(32))
    sync_warps()  # all have finished with the last item's
    for i in gl.static_range(2):
        queries[0].index(2 * HALF + i).store(_shuffled(pieces[i]))
    if len(queries) == 2:
        queries[1].index(HALF).store(rope.reshape([HEADS, 2, 4, 2, 2]).permute((0, 1, 3, 2, 4)).reshape([HEADS, 32]))
    fence_async_shared()
    sync_warps()


@gluon.constexpr_function
def _addition(head_dim: int) -> str:
    """Of four sums, given their key's slot and their address in slot 0."""
    return (
        "{ .reg .pred valid; .reg .b64 target; setp.ge.s32 valid, $8, 0;"
        f"mad.wide.s32 target, $8, {4 * head_dim}, $12;"
        "@valid red.global.add.v4.f32 [target], {$4, $5, $6, $7}; }"
    )


@gluon.jit
def _add(sums: tensor, slots: tensor, start: tensor, HEAD_DIM: constexpr) -> None:
    channels = gl.arange(0, sums.shape[1], gl.SliceLayout(0, sums.type.layout))[None, :] & ~3
    operands = (sums, slots[:, None], (start + channels).to(gl.int64))
    gl.inline_asm_elementwise(_addition(HEAD_DIM), "=r,=r,=r,=r,f,f,f,f,r,r,r,r,l,l,l,l", operands, gl.int32, False, 4)


@gluon.jit
def _multiply(stage: Stage, queries: shared_memory_descriptor, grads: gl.tuple, scale: tensor) -> gl.tuple:
    """A piece of the block's gradient, and its keys' slots."""
    zeros = gl.zeros([PIECE, KEY_BLOCK], gl.float32, _SUMS)
    pending = warpgroup_mma(queries.permute((1, 0)), stage.slopes, zeros, use_acc=False, is_async=True)
    for i in gl.static_range(len(grads)):
        sums = warpgroup_mma_wait(0, deps=[pending])
        weights = stage.weights.slice(i * _SLICE, _SLICE)
        pending = warpgroup_mma(grads[i], weights, sums * scale if i == 0 else sums, is_async=True)
    slots = stage.slots.load(gl.SliceLayout(1, _runs(KEY_BLOCK)))
    sums = warpgroup_mma_wait(0, deps=[pending]).permute((1, 0))
    sums = sums.reshape([KEY_BLOCK, 2, 4, 2, 8]).permute((0, 2, 4, 1, 3)).reshape([KEY_BLOCK, PIECE])
    return gl.convert_layout(sums, _runs(KEY_BLOCK), assert_trivial=True), slots


@gluon.jit
def _multiply_rope(stage: Stage, queries: shared_memory_descriptor, scale: tensor) -> gl.tuple:
    zeros = gl.zeros([KEY_BLOCK, 32], gl.float32, _ROPE_SUMS)
    pending = warpgroup_mma(stage.slopes.permute((1, 0)), queries, zeros, use_acc=False, is_async=True)
    slots = stage.slots.load(gl.SliceLayout(1, _ROPE_RUNS))
    sums = warpgroup_mma_wait(0, deps=[pending]) * scale
    sums = sums.reshape([KEY_BLOCK, 2, 2, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([KEY_BLOCK, 32])
    return gl.convert_layout(sums, _ROPE_RUNS), slots


@gluon.jit
def _load_grads(grad: tensor, heads: tensor, HEADS: constexpr, HALF: constexpr) -> gl.tuple:
    grads = ()
    for i in gl.static_range(2 * HALF, 2 * HALF + 2):
        slices = ()
        for first in gl.static_range(0, HEADS, _SLICE):
            start = grad + first * 512 + i * PIECE
            rows = _shuffled(_load_heads(start, 512 // 8, heads - first, _SLICE, PIECE, _runs(_SLICE)))
            slices += (gl.convert_layout(rows.permute((1, 0)), gl.DotOperandLayout(0, _SUMS, 2)),)
        grads += (slices,)
    return grads


@gluon.jit
def _scatter_block(
    stage: Stage, queries: gl.tuple, grads: gl.tuple, scale: tensor, dkv: tensor, HALF: constexpr
) -> None:
    HEAD_DIM: constexpr = 512 if len(queries) == 1 else 576
    if HEAD_DIM == 576:
        sums, slots = _multiply_rope(stage, queries[1].index(opaque(HALF)), scale)
        _add(sums, slots, dkv + 512 + 32 * HALF, HEAD_DIM)
    for i in gl.static_range(2):
        sums, slots = _multiply(stage, queries[0].index(opaque(2 * HALF + i)), grads[i], scale)
        await_turn(HALF)
        _add(sums, slots, dkv + (2 * HALF + i) * PIECE, HEAD_DIM)
        end_turn(HALF)


@gluon.jit
def scatter(
    tiles: Tiles, work: Work, queries: gl.tuple, scale: tensor, q: Strided, grad: tensor, dkv: tensor, HALF: constexpr
) -> None:
    HEADS: constexpr = tiles.buffers.shape[1]
    if HALF == 1:
        end_turn(HALF)
    taken = 0
    for item in range(gl.program_id(0), work.tiles * work.passes, gl.num_programs(0)):
        task, blocks = item_at(work, item, HEADS)
        if blocks > 0:
            first, heads = task.first_head.to(gl.int64), work.current.heads - task.first_head
            # Opaque, or every head's offset would be kept from item to item.
            stride = opaque(q.strides[1]) if q.strides[1].dtype == gl.int32 else q.strides[1]
            _store_queries(queries, q.data + (task.token * q.strides[0] + first * stride) * 8, stride, heads, HALF)
            grads = _load_grads(grad + (task.token * work.current.heads + first) * 512, heads, HEADS, HALF)
            # Not a range from `taken`: Triton 3.6 then takes it for unused, and starts every item at 0.
            for turn in range(blocks):
                _scatter_block(await_tiles(tiles, taken + turn), queries, grads, scale, dkv, HALF)
                # Only now have the slots surely been read: an arrival can overtake a load that waits behind atomics.
                release_tiles(tiles, taken + turn)
        taken += blocks
    if HALF == 0:
        await_turn(HALF)
