"""Who signals what in the two kernels. No other file knows of phases.

`weigh_token` has a loader and one or two weighers. They share one block of keys, whose every panel of 64 channels has
two barriers, each of which passes one phase for each block:

| Barrier | Signalled by | Awaited by |
|---|---|---|
| `loaded` | Each of the loader's threads, when its copies have landed: `announce_panel` | Weighers: `await_panel` |
| `released` | One thread of each weigher, after its products: `release_panel` | The loader: `claim_panel` |

In `scatter_slab` two warpgroups take turns, and never wait for each other. Each has its own tiles of weights and
slopes, and one barrier:

| Barrier | Signalled by | Awaited by |
|---|---|---|
| fetched | The warpgroup's first thread, and the bytes of its two loads: `fetch_tiles` | The warpgroup: `await_tiles` |

Nothing signals that the tiles are free: the warpgroup's four warps meet before it fetches again.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy, mbarrier

from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import run
from ..._runtime.ring import new_barriers
from ...latent.hopper.barriers import Gate, pass_gate
from ..rounds import KEY_BLOCK

THREADS = constexpr(gl.BlockedLayout([1], [32], [4], [0]))
HEADS = constexpr(128)  # of a tile of weights or of slopes
TILE_BYTES = constexpr(2 * HEADS.value * KEY_BLOCK.value)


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


# Gluon's own TMA has no eviction policy in Triton 3.6, and cannot give PTX a descriptor. This one is
# `scatter_slab`'s first parameter. Unless the tiles are the first to leave L2, they push kv's gradient out of it.
_FETCH = constexpr(
    "{ .reg .pred chosen; .reg .b64 map, policy; .reg .b32 zero; setp.ne.s32 chosen, $1, 0; @!chosen bra DONE;"
    "mov.b64 map, scatter_slab_param_0; cvta.param.u64 map, map; mov.b32 zero, 0;"
    "createpolicy.fractional.L2::evict_first.b64 policy;"
    f"mbarrier.arrive.expect_tx.shared.b64 _, [$3], {2 * TILE_BYTES.value};"
    + "".join(
        "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
        f" [$2 + {i * TILE_BYTES.value}], [map, {{zero, ${4 + i}}}], [$3], policy;"
        for i in range(2)
    )
    + "DONE: }"
)
_INITIALISE = constexpr("{ .reg .pred p; setp.eq.s32 p, $2, 0; @p mbarrier.init.shared.b64 [$1], 1; }")


@gluon.jit
def initialise(barrier: tensor) -> None:
    run(_INITIALISE, "=r,r,r", (barrier, gl.arange(0, 128, THREADS)))


@gluon.jit
def fetch_tiles(barrier: tensor, tiles: tensor, weights_row: tensor, slopes_row: tensor, is_wanted: tensor) -> None:
    """The first two are addresses in shared memory, and the rows are those of scratch."""
    chosen = ((gl.arange(0, 128, THREADS) == 0) & is_wanted).to(gl.int32)
    run(_FETCH, "=r,r,r,r,r,r", (chosen, tiles, barrier, weights_row, slopes_row))


@gluon.jit
def await_tiles(barrier: tensor, number: tensor) -> None:
    """`number` counts this warpgroup's fetches."""
    pass_gate(Gate(barrier, number & 1))
