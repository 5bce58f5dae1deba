"""Who signals what in the three kernels. Each has a finder and a loader of one warp each, and readers of a warpgroup.

A program takes item after item (see `schedule`). The finder offers each to the loader, which runs ahead into the next
while the readers finish one. All that they share passes through rings (see `_runtime.ring`). The loader `fill`s a stage
by TMA, a reader waits for it in `acquire`, and the stage is filled again once its readers have called `release`. An
`Item` is likewise passed on by `post` and `receive`.

| Kernel | Ring | A stage is released after |
|---|---|---|
| All | offers, from the finder to the loader | the item's loads, or before them if they are few |
| | notes, from the loader to the readers | the item's results |
| `attend_queries` | own: queries | the last scores |
| | keys | their scores |
| | values | their sums, a step later |
| `differentiate_queries` | own: queries, grads | the last products with the grads |
| | keys | their sums |
| | values | their products with the grads |
| `differentiate_keys` | own: keys, values | the last step |
| | steps: queries, grads, statistics | both their sums |

An item's own tile is cut into a *band* for each reader, and each band is a stage that only that reader releases. Bands
go round the readers from item to item, since a short sequence fills only the last. An item's note is posted after its
bands are claimed, so no reader waits on a stage that is a lap behind. Every other stage goes to all readers, in order.

A descriptor is [a sequence's start, positions, heads, channels], its first two axes having the same stride. A tile that
starts at a negative position is then filled with zeros there, and not with the previous sequence's tokens. So are the
channels beyond a tensor's own.

A tile is a tuple of *pieces*, whose widths are powers of two. Each has its own descriptor.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier

from ..._runtime import ring
from ..._runtime.gluon import start_bulk_load, sync_warps

ROWS = constexpr(64)  # of a band
LANES = constexpr(gl.BlockedLayout([1], [32], [1], [0]))  # of a role with one warp
PLAIN = constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
_NOTES, _NOTE_SIZE = constexpr(4), constexpr(32)


class Item(NamedTuple):
    steps: Any  # negative once there are no more items
    first: Any  # the own tile's first position
    end: Any  # of the other side's positions, in the first step of a lap
    reach: Any  # the query at position p sees the keys up to p + reach
    head: Any
    members: Any  # how many heads from that one on share its keys
    start: Any  # the own sequence's first token
    part: Any
    lap: Any  # the steps for each head of the other side
    passed: Any  # those of the first lap that earlier parts take
    other_head: Any
    other_start: Any


class Notes(NamedTuple):
    stages: shared_memory_descriptor
    barriers: ring.Ring


class Tiles(NamedTuple):
    tensors: gl.tuple  # a tuple of pieces for each, which are [stages, rows, width]
    barriers: ring.Ring


class Rings(NamedTuple):
    notes: Notes
    own: Tiles
    others: gl.tuple  # of `Tiles`, which each have a stage for every step
    initialised: shared_memory_descriptor  # completes once all their barriers are


@gluon.constexpr_function
def piece_layout(width: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(2 * width, 128), 16, rank=rank)


@gluon.jit
def _blank_ring(STAGES: constexpr) -> ring.Ring:
    """For `initialise`."""
    filled = gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout())
    return ring.Ring(filled, gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()))


@gluon.jit
def new_offers() -> Notes:
    return Notes(gl.allocate_shared_memory(gl.int32, [1, _NOTE_SIZE], PLAIN), ring.new_ring(1, 1))


@gluon.jit
def new_rings(own: gl.tuple, others: gl.tuple, VARIANT: constexpr) -> Rings:
    """`own` holds the descriptors of the own tensors."""
    notes = Notes(gl.allocate_shared_memory(gl.int32, [_NOTES, _NOTE_SIZE], PLAIN), _blank_ring(_NOTES))
    return Rings(notes, new_tiles(own, VARIANT.own_depth * VARIANT.readers), others, ring.new_barriers(1, 1))


@gluon.jit
def _initialise_ring(barriers: ring.Ring, READERS: constexpr) -> None:
    STAGES: constexpr = barriers.filled.shape[0]
    for stage in gl.static_range(STAGES):
        mbarrier.init(barriers.filled.index(stage), count=1)
        mbarrier.init(barriers.free.index(stage), count=READERS)


@gluon.jit
def initialise(rings: Rings, VARIANT: constexpr) -> None:
    """The loader does this while the finder looks for the first item."""
    _initialise_ring(rings.notes.barriers, VARIANT.readers)
    _initialise_ring(rings.own.barriers, 1)
    for i in gl.static_range(len(rings.others)):
        _initialise_ring(rings.others[i].barriers, VARIANT.readers)
    fence_async_shared()
    sync_warps()  # one lane arrives for all
    mbarrier.arrive(rings.initialised.index(0))


@gluon.jit
def await_initialised(rings: Rings) -> None:
    mbarrier.wait(rings.initialised.index(0), 0)


@gluon.jit
def await_room(notes: Notes, number: tensor) -> tensor:
    stage, phase = ring.stage_and_phase(notes.barriers, number)
    mbarrier.wait(notes.barriers.free.index(stage), phase ^ 1)
    return stage


@gluon.jit
def post(notes: Notes, number: tensor, fields: gl.tuple) -> None:
    """An `Item`, or just its first fields."""
    place = gl.arange(0, _NOTE_SIZE, LANES)
    note = gl.zeros_like(place)
    for i in gl.static_range(len(fields)):
        note = gl.where(place == i, fields[i], note)
    stage = await_room(notes, number)
    notes.stages.index(stage).store(note)
    sync_warps()  # one lane arrives for all
    mbarrier.arrive(notes.barriers.filled.index(stage))


@gluon.jit
def receive(notes: Notes, number: tensor) -> Item:
    ring.receive(notes.barriers, number)
    return read(notes, number)


@gluon.jit
def read(notes: Notes, number: tensor) -> Item:
    """A note can be read again until it is released, which spares registers."""
    EACH_THREAD: constexpr = gl.BlockedLayout([_NOTE_SIZE], [32], [gl.num_warps()], [0])
    note = notes.stages.index(stage_of(notes, number)).load(EACH_THREAD)
    f = ()
    for i in gl.static_range(12):
        f += (gl.sum(gl.where(gl.arange(0, _NOTE_SIZE, EACH_THREAD) == i, note, 0), 0),)
    return Item(f[0], f[1], f[2], f[3], f[4], f[5], f[6], f[7], f[8], f[9], f[10], f[11])


@gluon.jit
def new_tiles(descriptors: gl.tuple, STAGES: constexpr) -> Tiles:
    """`descriptors` holds a tuple for each tensor."""
    tensors = ()
    for i in gl.static_range(len(descriptors)):
        pieces = ()
        for j in gl.static_range(len(descriptors[i])):
            pieces += (_new_stages(descriptors[i][j], STAGES),)
        tensors += (pieces,)
    return Tiles(tensors, _blank_ring(STAGES))


@gluon.jit
def _new_stages(descriptor: gl.base_value, STAGES: constexpr) -> shared_memory_descriptor:
    SHAPE: constexpr = descriptor.block_type.shape
    LAYOUT: constexpr = piece_layout(SHAPE[3], 2)
    return gl.allocate_shared_memory(descriptor.dtype, [STAGES, SHAPE[1] * SHAPE[2], SHAPE[3]], LAYOUT)


@gluon.constexpr_function
def _stage_bytes(tensors: gl.tuple_type) -> int:
    return sum(2 * piece.shape[1] * piece.shape[2] for pieces in tensors.types for piece in pieces.types)


@gluon.jit
def fill(tiles: Tiles, descriptors: gl.tuple, step: tensor, head: tensor, start: tensor, position: tensor) -> None:
    stage, barrier = ring.claim(tiles.barriers, step, _stage_bytes(tiles.tensors.type))
    for i in gl.static_range(len(descriptors)):
        for j in gl.static_range(len(descriptors[i])):
            box = tiles.tensors[i][j].index(stage).reshape(descriptors[i][j].block_type.shape)
            start_bulk_load(descriptors[i][j], [start, position, head, j * tiles.tensors[i][0].shape[2]], barrier, box)


@gluon.jit
def open_item(rings: Rings, descriptors: gl.tuple, number: tensor, item: Item, VARIANT: constexpr) -> None:
    """Start loading an item's bands, and tell the readers of it."""
    READERS: constexpr = VARIANT.readers
    for band in gl.static_range(READERS):
        first = item.first + band * (ROWS // VARIANT.pack)
        fill(rings.own, descriptors, number * READERS + band, item.head, item.start, first)
    post(rings.notes, number, item)


@gluon.jit
def _place_of_band(number: tensor, READER: constexpr, VARIANT: constexpr) -> tensor:
    return ((number + READER).to(gl.uint32) % VARIANT.readers).to(gl.int32)


@gluon.jit
def band_of(number: tensor, READER: constexpr, VARIANT: constexpr) -> tensor:
    """A reader's band of an item, in the own ring."""
    return number * VARIANT.readers + _place_of_band(number, READER, VARIANT)


@gluon.jit
def first_of_band(item: Item, number: tensor, READER: constexpr, VARIANT: constexpr) -> tensor:
    return item.first + _place_of_band(number, READER, VARIANT) * (ROWS // VARIANT.pack)


@gluon.jit
def acquire(tiles: Tiles, step: tensor) -> gl.tuple:
    """Wait for a step's tiles."""
    return tiles_at(tiles, ring.receive(tiles.barriers, step))


@gluon.jit
def stage_of(shared: Tiles | Notes, step: tensor) -> tensor:
    return ring.stage_and_phase(shared.barriers, step)[0]


@gluon.jit
def tiles_at(tiles: Tiles, stage: tensor) -> gl.tuple:
    tensors = ()
    for i in gl.static_range(len(tiles.tensors)):
        pieces = ()
        for j in gl.static_range(len(tiles.tensors[i])):
            pieces += (tiles.tensors[i][j].index(stage),)
        tensors += (pieces,)
    return tensors


@gluon.jit
def release(shared: Tiles | Notes, step: tensor) -> None:
    sync_warps()  # one thread arrives for all
    ring.release(shared.barriers, step)


@gluon.jit
def pass_by(others: gl.tuple, taken: tensor, steps: tensor) -> None:
    """Release steps that a band has no use for."""
    for step in range(taken, taken + steps):
        for i in gl.static_range(len(others)):
            acquire(others[i], step)
            release(others[i], step)
