"""Who signals what, within a program and between the launches of one product.

Within a program there are two rings. Each stage has a barrier *filled* and a barrier *free*, as in `_runtime.ring`.
Here each multiplying warp waits and arrives by itself, in PTX: with Gluon's functions, all eight would meet each time.

| Ring | An item | Claimed and filled by | Released by each multiplying warp |
|---|---|---|---|
| Weights | Each warpgroup's span of codes and scales | Their loader, and any copying warps | Once it has read them |
| Activations | One or more steps' values | The activations' loader | Once its products have ended |

| Launch | Lets the next one start | Waits for the one before to end |
|---|---|---|
| `arrange_span` | At once | Before it starts |
| `multiply_tiles` | In `follow_earlier_launch` | There too, after `arrange_span`; otherwise before it starts |
| `add_partials` | When it ends | Before it loads any sums |

`multiply_few_rows` stands apart: it has no roles and no rings, and overlaps no launch.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime.ptx import run, uniform
from ..buffers import address_in

WEIGHTS, ACTIVATIONS = constexpr(0), constexpr(1)
MULTIPLYING_WARPS = constexpr(8)
COPYING_WARPS = constexpr(2)
LINE_BYTES = constexpr(128)  # a span's codes

_MOST_STAGES = MULTIPLYING_WARPS  # each of which starts one stage's barriers
_FREE = constexpr(2 * _MOST_STAGES.value)  # the first such barrier, after both rings' *filled*
# More than are used, so that they lie before the few bytes that Triton takes for the roles' arguments.
_BARRIERS = constexpr(64)

_START = constexpr("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.init.shared::cta.b64 [$1], $2; }")
_WAIT = constexpr("{ .reg .pred p; again: mbarrier.try_wait.parity.shared::cta.b64 p, [$1], $2; @!p bra.uni again; }")
_ARRIVE = constexpr("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.shared::cta.b64 _, [$1]; }")
_EXPECT = constexpr("{ .reg .pred p; elect.sync _|p, -1; @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2; }")


class Stages(NamedTuple):
    """All of a program's shared memory."""

    codes: Any
    scales: Any
    x: Any
    staging: Any  # of the results
    barriers: Any


class Item(NamedTuple):
    stage: Any
    phase: Any


@gluon.jit
def address_of_line(stages: Stages, item: Item, LINE: constexpr) -> tensor:
    return address_in(stages, stages.codes) + (item.stage * stages.codes.shape[1] + LINE) * LINE_BYTES


@gluon.jit
def filled_address(stages: Stages, RING: constexpr, item: Item) -> tensor:
    return address_in(stages, stages.barriers) + 8 * (RING * _MOST_STAGES + item.stage)


@gluon.jit
def _free_address(stages: Stages, RING: constexpr, item: Item) -> tensor:
    return filled_address(stages, RING, item) + 8 * _FREE


@gluon.jit
def warp_number() -> tensor:
    """Gluon takes a scalar to be the same in all warps, but each computes its own."""
    return uniform(run("mov.u32 $0, %tid.x;", "=r", ()) >> 5)


@gluon.jit
def new_stages(
    x: tensor_descriptor,
    scales: tensor_descriptor,
    staging: shared_memory_descriptor,
    TILE: constexpr,
    COPIES_CODES: constexpr,
) -> Stages:
    BANDS: constexpr = TILE.x_stages * TILE.steps * (128 // TILE.columns) * TILE.rows // 8
    stages = Stages(
        gl.allocate_shared_memory(gl.int32, [TILE.weight_stages, 128, 32], gl.NVMMASharedLayout(128, 32, 2)),
        gl.allocate_shared_memory(gl.int32, [TILE.weight_stages] + scales.block_type.shape, scales.layout),
        gl.allocate_shared_memory(x.dtype, [BANDS, 8, 64], x.layout),
        staging,
        gl.allocate_shared_memory(gl.int64, [_BARRIERS, 1], mbarrier.MBarrierLayout()),
    )
    item = Item(warp_number(), 0)
    for ring in gl.static_range(2):
        fillers = gl.to_tensor(1 + 32 * COPYING_WARPS if COPIES_CODES and ring == WEIGHTS else 1)
        run(_START, "=r,r,r", (filled_address(stages, ring, item), fillers))
        run(_START, "=r,r,r", (_free_address(stages, ring, item), gl.to_tensor(MULTIPLYING_WARPS)))
    fence_async_shared()  # TMA signals the barriers
    return stages


@gluon.jit
def first_item() -> Item:
    return Item(gl.to_tensor(0), gl.to_tensor(0))


@gluon.jit
def following(RING: constexpr, item: Item, TILE: constexpr) -> Item:
    STAGES: constexpr = TILE.weight_stages if RING == WEIGHTS else TILE.x_stages
    wraps = item.stage == STAGES - 1
    return Item(gl.where(wraps, 0, item.stage + 1), item.phase ^ wraps.to(gl.int32))


@gluon.jit
def await_free(stages: Stages, RING: constexpr, item: Item) -> None:
    run(_WAIT, "=r,r,r", (_free_address(stages, RING, item), item.phase ^ 1))  # a new barrier has passed phase 1


@gluon.jit
def claim_weights(stages: Stages, item: Item, BYTES: constexpr) -> shared_memory_descriptor:
    """Wait for the item's stage to be free. Return the barrier that TMA must signal."""
    await_free(stages, WEIGHTS, item)
    filled = stages.barriers.index(WEIGHTS * _MOST_STAGES + item.stage)
    mbarrier.expect(filled, BYTES)
    return filled


@gluon.jit
def claim_activations(stages: Stages, item: Item, size: tensor) -> tensor:
    """The same, for a number of bytes that varies. Return the barrier's address."""
    await_free(stages, ACTIVATIONS, item)
    filled = filled_address(stages, ACTIVATIONS, item)
    run(_EXPECT, "=r,r,r", (filled, size))
    return filled


@gluon.jit
def arrive_after_copies(stages: Stages, item: Item) -> None:
    """For each thread of the copying warps."""
    run("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [$1];", "=r,r", (filled_address(stages, WEIGHTS, item),))


@gluon.jit
def receive(stages: Stages, RING: constexpr, item: Item) -> None:
    run(_WAIT, "=r,r,r", (filled_address(stages, RING, item), item.phase))


@gluon.jit
def hold_back(stages: Stages, RING: constexpr, item: Item, is_first: tensor) -> None:
    """For a loader, until what the first products need has landed. Its next loads would delay the other loader's."""
    if is_first:
        receive(stages, RING, item)


@gluon.jit
def release(stages: Stages, RING: constexpr, item: Item) -> None:
    run(_ARRIVE, "=r,r", (_free_address(stages, RING, item),))


@gluon.jit
def follow_earlier_launch() -> None:
    """For the activations' loader. Only it reads what that launch writes, and no result is stored before it has."""
    run("griddepcontrol.wait; griddepcontrol.launch_dependents;", "=r", ())
