"""Who signals what in the two kernels. No other file knows of phases.

`weigh_token` has a loader and one or two weighers. They share one block of keys, whose every panel of 64 channels has
two barriers, each of which passes one phase for each block:

| Barrier | Signalled by | Awaited by |
|---|---|---|
| `loaded` | Each of the loader's threads, when its copies have landed: `announce_panel` | Weighers: `await_panel` |
| `released` | One thread of each weigher, after its products: `release_panel` | The loader: `claim_panel` |

In `differentiate_slab` each block's tiles of weights and slopes pass through a ring of stages:

| Barrier of a stage | Signalled by | Awaited by |
|---|---|---|
| fetched | The gatherer, and the bytes of its loads: `fetch_tiles` | It and the block's scatterer: `await_tiles` |
| released | Each warp of the block's scatterer: `release_tiles` | The gatherer: `await_release` |

Each stage has a *fetched* barrier for each scatterer, which could not otherwise tell its own phase from the one before.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, fence_async_shared, mbarrier

from ..._runtime.gluon import address_of, sync_warps
from ..._runtime.ptx import run
from ..._runtime.ring import new_barriers
from ...latent.hopper.barriers import Gate, arrive_by_warp, initialisation, pass_gate
from ..rounds import KEY_BLOCK

THREADS = constexpr(gl.BlockedLayout([1], [32], [4], [0]))
STAGES = constexpr(3)


class Block(NamedTuple):
    """Each has an entry for every panel."""

    keys: shared_memory_descriptor
    loaded: shared_memory_descriptor
    released: shared_memory_descriptor


@gluon.jit
def guarded(keys: shared_memory_descriptor, WEIGHERS: constexpr) -> Block:
    PANEL_COUNT: constexpr = keys.shape[0]
    return Block(keys, new_barriers(PANEL_COUNT, 128), new_barriers(PANEL_COUNT, WEIGHERS))


@gluon.jit
def claim_panel(block: Block, PANEL: constexpr, number: tensor) -> None:
    """`number` counts the token's blocks. A new barrier counts as having passed phase 1."""
    mbarrier.wait(block.released.index(PANEL), number & 1 ^ 1)


@gluon.jit
def announce_panel(block: Block, PANEL: constexpr) -> None:
    async_copy.mbarrier_arrive(block.loaded.index(PANEL), increment_count=False)


@gluon.jit
def await_panel(block: Block, PANEL: constexpr, number: tensor) -> None:
    mbarrier.wait(block.loaded.index(PANEL), number & 1)


@gluon.jit
def release_panel(block: Block, PANEL: constexpr) -> None:
    sync_warps()  # one thread arrives for all four warps
    mbarrier.arrive(block.released.index(PANEL))


class Tiles(NamedTuple):
    buffers: shared_memory_descriptor  # each stage's weights and slopes; the kernel's largest buffer
    barriers: tensor  # an address
    first_row: tensor  # of the token's, among the rows of scratch
    padded_heads: tensor
    blocks: tensor


_FETCHED = constexpr(2 * STAGES.value)
_INITIALISE = initialisation({8 * i: 1 if i < _FETCHED.value else 4 for i in range(3 * STAGES.value)})


@gluon.jit
def initialise(tiles: Tiles) -> None:
    run(_INITIALISE, "=r,r", (tiles.barriers,))
    fence_async_shared()


@gluon.jit
def _fetched(tiles: Tiles, block: tensor) -> Gate:
    return Gate(tiles.barriers + 8 * (block % _FETCHED), block // _FETCHED & 1)


@gluon.jit
def _released(tiles: Tiles, block: tensor) -> Gate:
    return Gate(tiles.barriers + 8 * (_FETCHED + block % STAGES), block // STAGES & 1)


@gluon.constexpr_function
def _fetch(tile_bytes: int) -> str:
    """Unless the tiles are the first to leave L2, they push kv's gradient out of it.

    Gluon's own TMA has no eviction policy in Triton 3.6, and cannot give PTX a descriptor. This one is
    `differentiate_slab`'s first parameter.
    """
    copies = "".join(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        f" [$2 + {i * tile_bytes}], [map, {{zero, ${4 + i}}}], [$3], policy;"
        for i in range(2)
    )
    return (
        "{ .reg .pred chosen; .reg .b64 map, policy; .reg .b32 zero; setp.ne.s32 chosen, $1, 0; @!chosen bra DONE;"
        "mov.b64 map, differentiate_slab_param_0; cvta.param.u64 map, map; mov.b32 zero, 0;"
        "createpolicy.fractional.L2::evict_first.b64 policy;"
        f"mbarrier.arrive.expect_tx.shared.b64 _, [$3], {2 * tile_bytes}; {copies} DONE: }}"
    )


@gluon.jit
def fetch_tiles(tiles: Tiles, block: tensor) -> None:
    BYTES: constexpr = 2 * tiles.buffers.shape[1] * KEY_BLOCK
    chosen = ((gl.arange(0, 128, THREADS) == 0) & (block < tiles.blocks)).to(gl.int32)
    stage = address_of(tiles.buffers, 0) + block % STAGES * (2 * BYTES)
    row = tiles.first_row + 2 * block * tiles.padded_heads
    run(_fetch(BYTES), "=r,r,r,r,r,r", (chosen, stage, _fetched(tiles, block).barrier, row, row + tiles.padded_heads))


@gluon.jit
def await_tiles(tiles: Tiles, block: tensor) -> gl.tuple:
    """The block's weights and slopes."""
    pass_gate(_fetched(tiles, block))
    return tiles.buffers.index(block % STAGES * 2), tiles.buffers.index(block % STAGES * 2 + 1)


@gluon.jit
def release_tiles(tiles: Tiles, block: tensor) -> None:
    arrive_by_warp(_released(tiles, block).barrier, True)


@gluon.jit
def await_release(tiles: Tiles, block: tensor) -> None:
    pass_gate(_released(tiles, block))
