"""What a program's three roles share. Each walks the program's segments by itself.

Keys pass through a ring of two stages in blocks of 64 tokens, and each request's queries through a ring of one. A row
of either is a *lead*, which for a key is also the value, and the *rest* of its channels. Once a block is scored, its
weights take the place of its rest. A segment without tokens has one block.

| Barrier | Signalled by | Awaited by |
|---|---|---|
| `filled` | The loader, for each of its threads | The scorer |
| `scored` | The scorer, when a block's weights and notes are written | The accumulator |
| `free` | The accumulator for keys, and the scorer for queries | The loader |
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from ...._runtime.gluon import sync_warps
from ...._runtime.ring import Ring, new_barriers, release, stage_and_phase
from ...schedule import Segment

TOKENS = constexpr(64)
ROLE_WARPS = constexpr(4)  # of the loader, and of the scorer
_PANELS = constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
VECTOR = constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# A block's notes, each with a number for every head. The last two come only with a segment's last block.
DECAY, TOTAL, LOG = constexpr(0), constexpr(1), constexpr(2)


class Form(NamedTuple):
    lead: int
    rest: int
    heads: int
    is_transposed: bool  # whether heads are the products' columns, which may be fewer than their 64 rows
    kv_format: str
    has_cap: bool
    scorer_registers: int
    loader_registers: int


class Stages(NamedTuple):
    lead: Any
    rest: Any  # with room for 64 channels
    ring: Ring


class Handover(NamedTuple):
    notes: Any
    ring: Ring  # `scored`, in place of `filled`, beside the keys' `free`


@gluon.jit
def new_stages(DTYPE: constexpr, COUNT: constexpr, ROWS: constexpr, LEAD: constexpr) -> Stages:
    return Stages(
        gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, LEAD], _PANELS),
        gl.allocate_shared_memory(DTYPE, [COUNT, ROWS, TOKENS], _PANELS),
        Ring(new_barriers(COUNT, 32 * ROLE_WARPS), new_barriers(COUNT, 1)),
    )


@gluon.jit
def new_handover(keys: Stages, HEADS: constexpr) -> Handover:
    COUNT: constexpr = keys.lead.shape[0]
    notes = gl.allocate_shared_memory(gl.float32, [3 * COUNT, HEADS], VECTOR)
    return Handover(notes, Ring(new_barriers(COUNT, 1), keys.ring.free))


@gluon.jit
def rest_of(stages: Stages, stage: tensor, FORM: constexpr) -> shared_memory_descriptor:
    return stages.rest.index(stage).slice(0, FORM.rest, 1)


@gluon.jit
def weights_of(keys: Stages, stage: tensor, FORM: constexpr) -> shared_memory_descriptor:
    return keys.rest.index(stage).slice(0, FORM.heads, 0)


@gluon.jit
def note_of(handover: Handover, stage: tensor, NOTE: constexpr) -> shared_memory_descriptor:
    return handover.notes.index(3 * stage + NOTE)


@gluon.jit
def count_blocks(segment: Segment) -> tensor:
    return gl.maximum(segment.last - segment.first - 1, 0) // TOKENS + 1


@gluon.jit
def brings_queries(segment: Segment, item: tensor) -> tensor:
    """A request's later chunks keep the queries of its earlier ones."""
    return (item == 0) | (segment.first == 0)


@gluon.jit
def await_free(stages: Stages, item: tensor) -> tensor:
    stage, phase = stage_and_phase(stages.ring, item)
    mbarrier.wait(stages.ring.free.index(stage), phase ^ 1)
    return stage


@gluon.jit
def signal_filled(ring: Ring, stage: tensor, ARRIVALS: constexpr) -> None:
    sync_warps()
    mbarrier.arrive(ring.filled.index(stage), count=ARRIVALS)


@gluon.jit
def signal_free(stages: Stages, item: tensor) -> None:
    sync_warps()
    release(stages.ring, item)
