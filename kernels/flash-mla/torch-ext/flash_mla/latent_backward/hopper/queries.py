"""q's gradient from a round's slopes; see `rounds`.

A program has half of the channels of one token. A *gatherer* fills a ring with blocks of keys and their slopes, and
each of one or two *summers* keeps the gradient of 64 heads in its registers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait
from triton.language.extra.cuda import gdc_wait

from ..._runtime import Strided
from ..._runtime.gluon import start_load, sync_warps
from ..._runtime.ptx import uniform
from ...latent.hopper.gather import finish_copies
from ...latent.hopper.memory import PANELS, VECTOR
from ...sectors import sectors_layout
from ..rounds import KEY_BLOCK, Round, Task, find_task, read_slots, weights_at
from .protocol import Guard, announce, await_loaded, claim, new_guard, release
from .scatterer import ROPE_PANELS

_STAGES = constexpr(4)
_STRETCH = constexpr(8)  # blocks whose slots are read at once, since that takes longer than a block does


@gluon.constexpr_function
def _lines(width: int) -> gl.BlockedLayout:
    lanes = min(width // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def _start_of(half: tensor, piece: constexpr) -> tensor:
    return half * 256 if piece == 0 else 512 + half * 32


@gluon.jit
def _read_stretch(task: Task, first: tensor) -> gl.tuple:
    slots, row = (), gl.arange(0, KEY_BLOCK, gl.BlockedLayout([1], [32], [4], [0]))
    for i in gl.static_range(_STRETCH):
        slots += (read_slots(task, (first + i) * KEY_BLOCK + row),)
    return slots


@gluon.jit
def _gather(
    guard: Guard,
    keys: gl.tuple,
    slopes: shared_memory_descriptor,
    listed: shared_memory_descriptor,
    task: Task,
    kv: Strided,
    half: tensor,
) -> None:
    head = gl.arange(0, slopes.shape[1], gl.SliceLayout(1, _lines(KEY_BLOCK)))[:, None]
    tile = head * KEY_BLOCK + gl.arange(0, KEY_BLOCK, gl.SliceLayout(0, _lines(KEY_BLOCK)))[None, :]
    coming = _read_stretch(task, 0)
    for block in range(gl.cdiv(task.count, KEY_BLOCK)):
        stage = block % _STAGES
        if block % _STRETCH == 0:
            sync_warps()
            for i in gl.static_range(_STRETCH):
                listed.index(i).store(coming[i])
            sync_warps()
            coming = _read_stretch(task, block + _STRETCH)
        slots = ()
        for i in gl.static_range(len(keys)):
            slots += (listed.index(block % _STRETCH).load(gl.SliceLayout(1, _lines(keys[i].shape[2])))[:, None],)
        claim(guard, stage, block // _STAGES)
        start_load(slopes.index(stage), gl.multiple_of(weights_at(task, block) + task.plane + tile, [16, 16]))
        for i in gl.static_range(len(keys)):
            channel = gl.arange(0, keys[i].shape[2], gl.SliceLayout(0, slots[i].type.layout))[None, :]
            pointers = kv.data + _start_of(half, i) + slots[i].to(gl.int64) * kv.strides[0] * 8 + channel
            start_load(keys[i].index(stage), gl.multiple_of(pointers, [16, 16]), slots[i] >= 0)
        announce(guard, stage)
    finish_copies()


@gluon.jit
def _new_sums(WIDTH: constexpr) -> tensor:
    return gl.zeros([64, WIDTH], gl.float32, gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16]))


@gluon.jit
def _sum(
    guard: Guard,
    keys: gl.tuple,
    slopes: shared_memory_descriptor,
    task: Task,
    half: tensor,
    scale: tensor,
    dq: tensor,
    heads: tensor,
    SUMMER: constexpr,
) -> None:
    HEAD_DIM: constexpr = 512 if len(keys) == 1 else 576
    sums = ()
    for i in gl.static_range(len(keys)):
        sums += (_new_sums(keys[i].shape[2]),)
    for block in range(uniform(gl.cdiv(task.count, KEY_BLOCK))):
        stage, pending = block % _STAGES, ()
        await_loaded(guard, stage, block // _STAGES)
        own = slopes.index(stage).slice(64 * SUMMER, 64)
        for i in gl.static_range(len(keys)):
            pending += (warpgroup_mma(own, keys[i].index(stage), sums[i], is_async=True),)
        sums = warpgroup_mma_wait(0, deps=pending) if len(keys) > 1 else (warpgroup_mma_wait(0, deps=pending),)
        release(guard, stage)

    for i in gl.static_range(len(keys)):
        piece = gl.convert_layout((sums[i] * scale).to(dq.dtype.element_ty), sectors_layout(sums[i].shape[1]))
        head = task.first_head + 64 * SUMMER + gl.arange(0, 64, gl.SliceLayout(1, piece.type.layout))[:, None]
        channel = gl.arange(0, piece.shape[1], gl.SliceLayout(0, piece.type.layout))[None, :]
        targets = dq + _start_of(half, i) + (task.token * heads + head) * HEAD_DIM + channel
        gl.store(gl.multiple_of(targets, [16, 16]), piece, head < heads, cache_modifier=".cs")


@gluon.jit
def sum_query_gradient(
    current: Round, scale: tensor, kv: Strided, dq: tensor, HEAD_DIM: constexpr, HEADS: constexpr
) -> None:
    """Strides count 8 channels. It may run beside the launch before, whose results it does not need."""
    DTYPE: constexpr = dq.dtype.element_ty
    task, half = find_task(current, gl.program_id(0) // 2, HEADS), gl.program_id(0) % 2
    keys = (gl.allocate_shared_memory(DTYPE, [_STAGES, KEY_BLOCK, 256], PANELS),)
    if HEAD_DIM == 576:
        keys += (gl.allocate_shared_memory(DTYPE, [_STAGES, KEY_BLOCK, 32], ROPE_PANELS),)
    slopes = gl.allocate_shared_memory(DTYPE, [_STAGES, HEADS, KEY_BLOCK], PANELS)
    listed = gl.allocate_shared_memory(gl.int32, [_STRETCH, KEY_BLOCK], VECTOR)
    guard = new_guard(_STAGES, HEADS // 64)
    if HEADS == 64:
        gl.warp_specialize(
            [
                (_gather, (guard, keys, slopes, listed, task, kv, half)),
                (_sum, (guard, keys, slopes, task, half, scale, dq, current.heads, 0)),
            ],
            [4],
            [192],
        )
    else:
        gl.warp_specialize(
            [
                (_gather, (guard, keys, slopes, listed, task, kv, half)),
                (_sum, (guard, keys, slopes, task, half, scale, dq, current.heads, 0)),
                (_sum, (guard, keys, slopes, task, half, scale, dq, current.heads, 1)),
            ],
            [4, 4],
            [192, 192],
        )
    if gl.program_id(0) == gl.num_programs(0) - 1:
        gdc_wait()  # whatever follows this launch then follows the one before it too
