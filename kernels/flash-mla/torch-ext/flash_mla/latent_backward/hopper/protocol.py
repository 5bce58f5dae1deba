"""Who signals what in the three kernels. No other file knows of phases.

`weigh_token` and `sum_query_gradient` each have a warpgroup that loads, and one or two that read. A `Guard` watches
their buffers: in the first the panels of one block of keys, and in the second a ring of blocks.

| Barrier of a buffer | Signalled by | Awaited by |
|---|---|---|
| `loaded` | Each of the loading threads, when its copies have landed: `announce` | Readers: `await_loaded` |
| `released` | One thread of each reader, after its products: `release` | The loading threads: `claim` |

In `scatter_tokens` each block's weights, slopes and slots pass through a ring of stages. Blocks are numbered from the
program's start.

| Barrier of a stage | Signalled by | Awaited by |
|---|---|---|
| fetched | The loader, and the bytes of its loads: `fetch_tiles` | Both scatterers: `await_tiles` |
| released | Each warp of both scatterers: `release_tiles` | The loader: `fetch_tiles` |

The scatterers also take *turns* with their atomics, at two of the hardware's named barriers that Triton leaves free.
They would otherwise stay in step, and both multiply at once. The second ends a turn before either has one.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import run
from ..._runtime.ring import new_barriers
from ...latent.hopper.barriers import Gate, arrive_by_warp, initialisation, pass_gate
from ..rounds import KEY_BLOCK

STAGES = constexpr(2)


class Guard(NamedTuple):
    """Each has an entry for every buffer."""

    loaded: shared_memory_descriptor
    released: shared_memory_descriptor


@gluon.jit
def new_guard(BUFFERS: constexpr, READERS: constexpr) -> Guard:
    return Guard(new_barriers(BUFFERS, 128), new_barriers(BUFFERS, READERS))


@gluon.jit
def claim(guard: Guard, buffer: tensor, lap: tensor) -> None:
    """`lap` counts the buffer's earlier uses. A new barrier counts as having passed phase 1."""
    mbarrier.wait(guard.released.index(buffer), lap & 1 ^ 1)


@gluon.jit
def announce(guard: Guard, buffer: tensor) -> None:
    async_copy.mbarrier_arrive(guard.loaded.index(buffer), increment_count=False)


@gluon.jit
def await_loaded(guard: Guard, buffer: tensor, lap: tensor) -> None:
    mbarrier.wait(guard.loaded.index(buffer), lap & 1)


@gluon.jit
def release(guard: Guard, buffer: tensor) -> None:
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(guard.released.index(buffer))


class Tiles(NamedTuple):
    buffers: shared_memory_descriptor  # each stage's weights and slopes
    slots: shared_memory_descriptor  # a row for each stage; the barriers follow
    buffers_address: tensor
    slots_address: tensor


class Stage(NamedTuple):
    weights: shared_memory_descriptor
    slopes: shared_memory_descriptor
    slots: shared_memory_descriptor


_SLOT_BYTES = constexpr(4 * KEY_BLOCK.value)
_INITIALISE = initialisation({8 * i: 1 if i < STAGES.value else 8 for i in range(2 * STAGES.value)})


@gluon.jit
def _barrier(tiles: Tiles, index: tensor) -> tensor:
    return tiles.slots_address + STAGES * _SLOT_BYTES + 8 * index


@gluon.jit
def initialise(tiles: Tiles) -> None:
    run(_INITIALISE, "=r,r", (_barrier(tiles, 0),))
    fence_async_shared()
    sync_warps()


@gluon.constexpr_function
def _fetch(tile_bytes: int) -> str:
    """Unless the tiles are the first to leave L2, they push kv's gradient out of it.

    Gluon's own TMA has no eviction policy in Triton 3.6, and cannot give PTX a descriptor. This one is
    `scatter_tokens`' first parameter.
    """
    copies = "".join(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        f" [$2 + {i * tile_bytes}], [map, {{zero, ${3 + i}}}], [$1], policy;"
        for i in range(2)
    )
    return (
        "{ .reg .pred chosen; .reg .b64 map, policy; .reg .b32 zero; elect.sync _|chosen, -1; @!chosen bra DONE;"
        "mov.b64 map, scatter_tokens_param_0; cvta.param.u64 map, map; mov.b32 zero, 0;"
        "createpolicy.fractional.L2::evict_first.b64 policy;"
        f"mbarrier.arrive.expect_tx.shared.b64 _, [$1], {2 * tile_bytes + _SLOT_BYTES.value}; {copies}"
        f"cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [$5], [$6], {_SLOT_BYTES.value}, [$1];"
        "DONE: bar.warp.sync -1; }"
    )


@gluon.jit
def fetch_tiles(tiles: Tiles, number: tensor, row: tensor, padded_heads: tensor, slots: tensor) -> None:
    """`row` is the weights' first in scratch."""
    BYTES: constexpr = 2 * tiles.buffers.shape[1] * KEY_BLOCK
    stage = number % STAGES
    pass_gate(Gate(_barrier(tiles, STAGES + stage), number // STAGES & 1 ^ 1))
    targets = tiles.buffers_address + stage * (2 * BYTES), tiles.slots_address + stage * _SLOT_BYTES
    operands = (_barrier(tiles, stage), targets[0], row, row + padded_heads, targets[1], slots)
    run(_fetch(BYTES), "=r,r,r,r,r,r,l", operands)


@gluon.jit
def await_tiles(tiles: Tiles, number: tensor) -> Stage:
    stage = number % STAGES
    pass_gate(Gate(_barrier(tiles, stage), number // STAGES & 1))
    return Stage(tiles.buffers.index(2 * stage), tiles.buffers.index(2 * stage + 1), tiles.slots.index(stage))


@gluon.jit
def release_tiles(tiles: Tiles, number: tensor) -> None:
    arrive_by_warp(_barrier(tiles, STAGES + number % STAGES), True)


@gluon.jit
def await_turn(ROLE: constexpr) -> None:
    run("bar.sync $1, 256;", "=r,r", (gl.to_tensor(14 + ROLE),))


@gluon.jit
def end_turn(ROLE: constexpr) -> None:
    run("bar.arrive $1, 256;", "=r,r", (gl.to_tensor(15 - ROLE),))
