"""The weights and slopes of a round of sparse prefill's gradients; see `rounds`.

A program has one token. Each of its one or two *weighers* keeps 64 heads' output gradients in registers and their
queries in shared memory. That leaves room for a single block of keys, so the loader refills it panel by panel.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from ..._runtime import Strided
from ..._runtime.gluon import start_load, sync_warps
from ..._runtime.ptx import opaque, run, uniform
from ...latent.hopper.gather import finish_copies
from ...latent.hopper.memory import PANELS
from ...latent.hopper.scorer import QUERY_OPERAND
from ...latent.hopper.threads import HEADS, SCORES
from ..coefficients import Lines, coefficients_of
from ..rounds import (
    KEY_BLOCK,
    Round,
    Task,
    find_task,
    read_slots,
    weigh_pairs,
    weights_at,
)
from .protocol import Guard, announce, await_loaded, claim, new_guard, release

LINES = constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
# What each thread stores: runs of 8 keys.
RUNS = constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 32], [8, 0]],
        [[0, 8], [0, 16], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)


class Block(NamedTuple):
    keys: shared_memory_descriptor  # in panels
    guard: Guard


class Heads(NamedTuple):
    """One token's."""

    count: tensor
    queries: tensor
    stride: tensor  # of the queries, in 8 channels


@gluon.jit
def _load(block: Block, task: Task, kv: Strided) -> None:
    PANEL_COUNT: constexpr = block.keys.shape[0]
    row = gl.arange(0, KEY_BLOCK, gl.SliceLayout(1, LINES))[:, None]
    positions = row & 33 | (row & 6) << 2 | (row & 24) >> 2  # see `_in_order`
    channels = gl.arange(0, 64, gl.SliceLayout(0, LINES))[None, :]
    slots = read_slots(task, positions)
    for number in range(gl.cdiv(task.count, KEY_BLOCK)):
        starts, valid = kv.data + slots.to(gl.int64) * kv.strides[0] * 8 + channels, slots >= 0
        for panel in gl.static_range(PANEL_COUNT):
            claim(block.guard, panel, number)
            start_load(block.keys.index(panel), starts + 64 * panel, valid)
            announce(block.guard, panel)
            if panel == 0:
                slots = read_slots(task, (number + 1) * KEY_BLOCK + positions)
    finish_copies()


@gluon.jit
def _in_order(x: tensor) -> tensor:
    """Undo the loader's shuffle of the keys, which leaves each thread runs of 16 bytes to store."""
    x = x.reshape([64, 2, 4, 4, 2]).permute((0, 1, 3, 2, 4)).reshape([64, KEY_BLOCK])
    return gl.convert_layout(x, RUNS, assert_trivial=True)


@gluon.jit
def _store(target: tensor, x: tensor) -> None:
    x = _in_order(x.to(target.dtype.element_ty))
    row, key = gl.arange(0, 64, gl.SliceLayout(1, RUNS)), gl.arange(0, 64, gl.SliceLayout(0, RUNS))
    pointers = target + (row[:, None] * KEY_BLOCK + key[None, :])
    gl.store(gl.multiple_of(pointers, [16, 16]), x, cache_modifier=".cs")


@gluon.jit
def _start_rows(
    panels: shared_memory_descriptor, data: tensor, stride: tensor, first: tensor, count: tensor, COUNT: constexpr
) -> None:
    """`stride` counts 8 channels."""
    head = first + gl.arange(0, 64, gl.SliceLayout(1, LINES))[:, None]
    starts = data + head.to(gl.int64) * stride * 8 + gl.arange(0, 64, gl.SliceLayout(0, LINES))[None, :]
    for panel in gl.static_range(COUNT):
        start_load(panels.index(panel), gl.multiple_of(starts + 64 * panel, [16, 16]), head < count)


@gluon.jit
def _take_heads(heads: Heads, given: Lines, task: Task, first: tensor, queries: shared_memory_descriptor) -> gl.tuple:
    """Fill `queries`. Return the panels of the gradients, which pass through it first, and the coefficients."""
    start = task.token * heads.count * 512
    _start_rows(queries, given.grad + start, 512 // 8, first, heads.count, 8)
    head = first + gl.arange(0, 64, gl.SliceLayout(1, RUNS))[:, None]
    starts = given.out + start + head.to(gl.int64) * 512 + gl.arange(0, 64, gl.SliceLayout(0, RUNS))[None, :]
    outs = ()
    for panel in gl.static_range(8):
        outs += (gl.load(starts + 64 * panel, head < heads.count, 0.0),)
    finish_copies()
    sync_warps()
    operands, deltas = (), 0.0
    for panel in gl.static_range(8):
        deltas += gl.sum(queries.index(panel).load(RUNS).to(gl.float32) * outs[panel].to(gl.float32), 1)
    sync_warps()  # or ptxas would load the operands early, and spill
    for panel in gl.static_range(8):
        operands += (queries.index(panel).load(QUERY_OPERAND),)
    sync_warps()
    _start_rows(queries, heads.queries, heads.stride, first, heads.count, queries.shape[0])
    head, deltas = first + gl.arange(0, 64, HEADS), gl.convert_layout(deltas, HEADS, assert_trivial=True)
    logs, gates, offsets = coefficients_of(given, task.token * heads.count + head, head, head < heads.count, deltas)
    finish_copies()
    fence_async_shared()
    sync_warps()
    return operands, (logs[:, None], gates[:, None], offsets[:, None])


@gluon.jit
def _weigh(
    block: Block,
    queries: shared_memory_descriptor,
    task: Task,
    heads: Heads,
    given: Lines,
    scale: tensor,
    WEIGHER: constexpr,
) -> None:
    PANEL_COUNT: constexpr = block.keys.shape[0]
    grads, coefficients = _take_heads(heads, given, task, task.first_head + 64 * WEIGHER, queries)
    for number in range(uniform(gl.cdiv(task.count, KEY_BLOCK))):
        dots, products = gl.zeros([64, 64], gl.float32, SCORES), gl.zeros([64, 64], gl.float32, SCORES)
        for panel in gl.static_range(PANEL_COUNT):
            await_loaded(block.guard, panel, number)
            keys = block.keys.index(opaque(panel)).permute((1, 0))
            dots = warpgroup_mma(queries.index(opaque(panel)), keys, dots, use_acc=panel > 0, is_async=True)
            if panel > 0:
                run("wgmma.wait_group.sync.aligned 1;", "=r", ())
            if panel < 8:
                products = warpgroup_mma(grads[panel], keys, products, use_acc=panel > 0, is_async=True)
            if panel > 0:
                release(block.guard, panel - 1)
        dots, products = warpgroup_mma_wait(0, deps=[dots, products])
        release(block.guard, PANEL_COUNT - 1)
        weights, slopes = weigh_pairs(dots, products, scale, coefficients)
        target = weights_at(task, number) + 64 * WEIGHER * KEY_BLOCK
        _store(target, weights)
        _store(target + task.plane, slopes)


@gluon.jit
def weigh_token(
    current: Round,
    scale: tensor,
    q: Strided,
    kv: Strided,
    given: Lines,
    PANEL_COUNT: constexpr,
    WEIGHERS: constexpr,
) -> None:
    """Strides count 8 channels."""
    DTYPE: constexpr = q.data.dtype.element_ty
    task = find_task(current, gl.program_id(0), 64 * WEIGHERS)
    own = Heads(current.heads, q.data + task.token * q.strides[0] * 8, q.strides[1])
    keys = gl.allocate_shared_memory(DTYPE, [PANEL_COUNT, 64, 64], PANELS)
    queries = gl.allocate_shared_memory(DTYPE, [PANEL_COUNT, 64, 64], PANELS)
    block = Block(keys, new_guard(PANEL_COUNT, WEIGHERS))
    if WEIGHERS == 1:
        gl.warp_specialize(
            [(_load, (block, task, kv)), (_weigh, (block, queries, task, own, given, scale, 0))], [4], [232]
        )
    else:
        more_queries = gl.allocate_shared_memory(DTYPE, [PANEL_COUNT, 64, 64], PANELS)
        gl.warp_specialize(
            [
                (_load, (block, task, kv)),
                (_weigh, (block, queries, task, own, given, scale, 0)),
                (_weigh, (block, more_queries, task, own, given, scale, 1)),
            ],
            [4, 4],
            [232, 232],
        )
