"""The role that gathers a slab of each block's keys, refills the tiles, and sums the queries' gradient."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from ..._runtime.gluon import start_load, sync_warps
from ..._runtime.ptx import uniform
from ..rounds import KEY_BLOCK, Task, read_slots
from .protocol import STAGES, Tiles, await_release, await_tiles, fetch_tiles
from .scatterer import new_sums


class Keys(NamedTuple):
    stages: gl.tuple  # of the slab, and of its RoPE channels if there are any
    data: tensor
    stride: tensor  # in 8 channels


@gluon.constexpr_function
def _lines(width: int) -> gl.BlockedLayout:
    lanes = min(width // 8, 8)
    return gl.BlockedLayout([1, 8], [32 // lanes, lanes], [4, 1], [1, 0])


@gluon.jit
def _slots_of(keys: Keys, task: Task, block: tensor) -> gl.tuple:
    slots = ()
    for i in gl.static_range(len(keys.stages)):
        row = gl.arange(0, KEY_BLOCK, gl.SliceLayout(1, _lines(keys.stages[i].shape[2])))
        slots += (read_slots(task, block * KEY_BLOCK + row[:, None]),)
    return slots


@gluon.jit
def _start_keys(keys: Keys, starts: gl.tuple, slots: gl.tuple, stage: tensor) -> None:
    for i in gl.static_range(len(slots)):
        channel = gl.arange(0, keys.stages[i].shape[2], gl.SliceLayout(0, slots[i].type.layout))[None, :]
        pointers = keys.data + starts[i] + slots[i].to(gl.int64) * keys.stride * 8 + channel
        start_load(keys.stages[i].index(stage), gl.multiple_of(pointers, [16, 16]), slots[i] >= 0)
    async_copy.commit_group()


@gluon.jit
def gather(tiles: Tiles, gradient: gl.tuple, HEAD_DIM: constexpr) -> None:
    """`gradient` has the other arguments of `_sum_gradient`, or none if that is not wanted."""
    if len(gradient) == 0:
        for block in range(uniform(tiles.blocks)):
            _refill(tiles, block)
    else:
        _sum_gradient(tiles, *gradient, HEAD_DIM)


@gluon.jit
def _refill(tiles: Tiles, block: tensor) -> None:
    await_release(tiles, block)
    fetch_tiles(tiles, block + STAGES)


@gluon.jit
def _sum_gradient(
    tiles: Tiles,
    keys: Keys,
    task: Task,
    starts: gl.tuple,
    scale: tensor,
    dq: tensor,
    heads: tensor,
    HEAD_DIM: constexpr,
) -> None:
    """`dq` is the token's. Its sums go by 64 heads, and within those by piece of the slab."""
    PIECES: constexpr = len(keys.stages)
    COUNT: constexpr = tiles.buffers.shape[1] // 64 * PIECES
    early = ()
    for block in gl.static_range(STAGES):
        early += (_slots_of(keys, task, block),)
    for block in gl.static_range(STAGES):
        _start_keys(keys, starts, early[block], block)
    slots, sums = _slots_of(keys, task, STAGES), ()
    for i in gl.static_range(COUNT):
        sums += (new_sums(keys.stages[i % PIECES].shape[2]),)

    for block in range(uniform(tiles.blocks)):
        stage = block % STAGES
        async_copy.wait_group(STAGES - 1)
        sync_warps()
        _, slopes = await_tiles(tiles, block)
        pending = ()
        for i in gl.static_range(COUNT):
            operands = slopes.slice(i // PIECES * 64, 64), keys.stages[i % PIECES].index(stage)
            pending += (warpgroup_mma(operands[0], operands[1], sums[i], is_async=True),)
        sums = warpgroup_mma_wait(0, deps=pending) if COUNT > 1 else (warpgroup_mma_wait(0, deps=pending),)
        sync_warps()  # every warp has finished with the stage
        _start_keys(keys, starts, slots, stage)
        slots = _slots_of(keys, task, block + STAGES + 1)
        _refill(tiles, block)
    async_copy.wait_group(0)

    for i in gl.static_range(COUNT):
        head = task.first_head + i // PIECES * 64 + gl.arange(0, 64, gl.SliceLayout(1, sums[i].type.layout))[:, None]
        channel = gl.arange(0, sums[i].shape[1], gl.SliceLayout(0, sums[i].type.layout))[None, :]
        targets = dq + starts[i % PIECES] + head.to(gl.int64) * HEAD_DIM + channel
        gl.store(gl.multiple_of(targets, [16, 16]), (sums[i] * scale).to(dq.dtype.element_ty), head < heads)
