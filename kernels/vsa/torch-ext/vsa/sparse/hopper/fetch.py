"""Bringing a plan's tiles into shared memory: contiguous ones by TMA, packed ones by cp.async.

There is no producer warp. Each program refills its own stages while its products run, and two or three
programs on a multiprocessor keep the tensor cores busy.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..._runtime.gluon import start_bulk_load, start_load, sync_warps
from ...rows import Rows, row_at, stride_of
from ..plans import TILE, Plan, rows_in_tile
from ..tiles import Place

PAIR_LAYOUT = constexpr(gl.NVMMASharedLayout(0, 32, rank=1))


class Described(NamedTuple):
    """A tensor, both for TMA and for cp.async."""

    descriptor: Any
    rows: Rows


class Source(NamedTuple):
    """One head of a tensor."""

    descriptor: Any
    start: Any
    row_bytes: Any
    channels: Any  # that may be read: whole multiples of 16 bytes


class PairSource(NamedTuple):
    """The queries' pairs of statistics."""

    descriptor: Any
    data: Any
    offset: Any  # of this head


@gluon.jit
def source_of(x: Described, place: Place, DIM: constexpr) -> Source:
    start, row_bytes = row_at(x.rows, (place.batch, place.head), DIM), (2 * stride_of(x.rows, 2, DIM)).to(gl.uint32)
    return Source(x.descriptor, start, row_bytes, gl.to_tensor((DIM + 7) // 8 * 8))


@gluon.constexpr_function
def width_of(dim: int) -> int:
    """Of every tile. The channels beyond the head size are zeros."""
    return 64 if dim <= 64 else 128


@gluon.constexpr_function
def tile_layout(rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128, 16, rank)


@gluon.constexpr_function
def _chunk_layout(dim: int) -> gl.DistributedLinearLayout:
    """Warp w copies chunk w, so a thread needs one entry of the plan."""
    registers = [[0, 1], [0, 2], [0, 4]] + [[0, 64]] * (dim // 128) + [[4, 0], [8, 0]]
    lanes = [[0, 8], [0, 16], [0, 32], [1, 0], [2, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, dim])


@gluon.jit
def new_stages(like: Rows, COUNT: constexpr, DIM: constexpr) -> shared_memory_descriptor:
    return gl.allocate_shared_memory(like.data.dtype.element_ty, [COUNT, TILE, width_of(DIM)], tile_layout(2))


@gluon.jit
def new_pair_stages(COUNT: constexpr) -> shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [COUNT, 2 * TILE], PAIR_LAYOUT)


@gluon.jit
def retire(barriers: shared_memory_descriptor) -> None:
    """Once every warp has finished with them, the barriers' and their stages' memory may be used again."""
    COUNT: constexpr = barriers.shape[0]
    sync_warps()
    for stage in gl.static_range(COUNT):
        mbarrier.invalidate(barriers.index(stage))


@gluon.jit
def first_entry(plan: Plan, tile: tensor) -> tensor:
    """Loaded a step ahead of its `fetch`, which would otherwise wait for it."""
    return gl.load(plan.entries + 4 * tile)


@gluon.jit
def _gather(source: Source, plan: Plan, tile: tensor, stage: shared_memory_descriptor) -> None:
    """Padding is not read: it becomes zero."""
    LAYOUT: constexpr = _chunk_layout(stage.shape[1])
    rows, real = rows_in_tile(plan, tile, gl.arange(0, TILE, gl.SliceLayout(1, LAYOUT)))
    channel = gl.arange(0, stage.shape[1], gl.SliceLayout(0, LAYOUT))
    # In bytes and from 32-bit factors, a row's address is one instruction.
    offsets = rows.to(gl.uint32).to(gl.uint64) * source.row_bytes.to(gl.uint64)
    pointers = ((source.start + channel).to(gl.pointer_type(gl.int8))[None, :] + offsets[:, None]).to(
        source.start.dtype
    )
    inside = real[:, None] & (channel < source.channels)[None, :]
    start_load(stage, gl.max_contiguous(gl.multiple_of(pointers, [16, 16]), [1, 8]), inside)


@gluon.jit
def fetch(
    sources: gl.tuple, stages: gl.tuple, barriers: shared_memory_descriptor, stage: tensor,
    place: Place, plan: Plan, tile: tensor, entry: tensor, statistics: gl.tuple = None,
) -> None:  # fmt: skip
    """Start loading a tile of each source into one stage, if the plan has that tile.

    `statistics`, if given, is a `PairSource` and its stages.
    """
    WIDTH: constexpr = stages[0].shape[2]
    barrier = barriers.index(stage)
    if tile < plan.contiguous:
        mbarrier.expect(barrier, len(sources) * TILE * WIDTH * 2 + (0 if statistics is None else TILE * 8))
        sync_warps()  # every warp has finished with the stage
        row = entry >> 5 << 4
        if statistics is not None:
            pairs, pair_stages = statistics
            start_bulk_load(pairs.descriptor, [pairs.offset + 2 * row], barrier, pair_stages.index(stage))
        for i in gl.static_range(len(sources)):
            whole = stages[i].index(stage).reshape([1, 1, TILE, WIDTH])
            start_bulk_load(sources[i].descriptor, [place.batch, place.head, row, 0], barrier, whole)
    elif tile < plan.tiles:
        sync_warps()  # likewise
        for i in gl.static_range(len(sources)):
            _gather(sources[i], plan, tile, stages[i].index(stage))
        if statistics is not None:
            pairs, pair_stages = statistics
            half = gl.arange(0, 2 * TILE, gl.BlockedLayout([1], [32], [4], [0]))
            rows, real = rows_in_tile(plan, tile, half // 2)
            start_load(pair_stages.index(stage), pairs.data + (pairs.offset + 2 * rows + half % 2), real)
        async_copy.mbarrier_arrive(barrier)  # holds the phase open until this thread's copies land
        sync_warps()  # every thread holds it before one of them arrives
        mbarrier.arrive(barrier)
