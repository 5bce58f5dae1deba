"""kv's gradient from a round's weights and slopes; see `rounds`.

L2's atomics set the pace, and all other traffic slows them. So a program takes every channel of a token, and reads its
tiles just once. Two *scatterers* have half of the channels each, one multiplying while the other's atomics drain.

The programs start together and take token after token. Since each token's keys are in order, they all add to the same
stretch of kv's gradient, which L2 holds. Every other token goes backwards, to start where the last one ended.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor
from triton.language.extra.cuda import gdc_launch_dependents

from ..._runtime import Strided
from ..._runtime.gluon import address_of
from ..._runtime.ptx import run
from ...latent.hopper.memory import PANELS, VECTOR
from ..rounds import KEY_BLOCK
from .protocol import STAGES, Tiles, fetch_tiles, initialise
from .scatterer import PIECE, ROPE_PANELS, Work, item_at, scatter

_LEAD = constexpr(4)  # blocks


@gluon.jit
def _prefetch(dkv: tensor, prefetched: tensor, block: tensor, blocks: tensor) -> None:
    """This program's share of the stretch that a block would add to, if keys were spread evenly."""
    PTX: constexpr = "{ .reg .pred p; elect.sync _|p, -1; @p cp.async.bulk.prefetch.L2.global [$1], $2; }"
    each = (prefetched // blocks).to(gl.int32) & ~31
    if (each > 0) & (block >= 0) & (block < blocks):
        run(PTX, "=r,l,r", (dkv + (block * gl.num_programs(0) + gl.program_id(0)).to(gl.int64) * each, 4 * each))


@gluon.jit
def _load(tiles: Tiles, work: Work, dkv: tensor, prefetched: tensor) -> None:
    HEADS: constexpr = tiles.buffers.shape[1]
    current, taken = work.current, 0
    for item in range(gl.program_id(0), work.tiles * work.passes, gl.num_programs(0)):
        task, blocks = item_at(work, item, HEADS)
        first_row = ((task.weights.to(gl.int64) - current.scratch.to(gl.int64)) // (2 * KEY_BLOCK)).to(gl.int32)
        goes_on = item // gl.num_programs(0) % 2 == 0
        for turn in range(blocks):
            block = gl.where(goes_on, turn, blocks - 1 - turn)
            row = first_row + 2 * block * current.padded_heads
            fetch_tiles(tiles, taken + turn, row, current.padded_heads, task.slots + block * KEY_BLOCK)
            if blocks == current.blocks:  # a token with fewer keys is likely to have only kv's first
                _prefetch(dkv, prefetched, block + gl.where(goes_on, _LEAD, -_LEAD), blocks)
        taken += blocks


@gluon.jit
def scatter_tokens(
    scratch: tensor_descriptor,
    work: Work,
    scale: tensor,
    q: Strided,
    grad: tensor,
    dkv: tensor,
    prefetched: tensor,
    HEAD_DIM: constexpr,
) -> None:
    """Strides count 8 channels. `scratch` must come first: `fetch_tiles` finds it by its position.

    For each item, a program brings `prefetched` elements of `dkv` into L2, ahead of the atomics.
    """
    HEADS: constexpr = scratch.block_type.shape[0]
    DTYPE: constexpr = q.data.dtype.element_ty
    gdc_launch_dependents()
    # In order of falling size, which the addresses rely on.
    queries = (gl.allocate_shared_memory(DTYPE, [512 // PIECE, HEADS, PIECE], PANELS),)
    buffers = gl.allocate_shared_memory(DTYPE, [2 * STAGES, HEADS, KEY_BLOCK], PANELS)
    if HEAD_DIM == 576:
        queries += (gl.allocate_shared_memory(DTYPE, [2, HEADS, 32], ROPE_PANELS),)
    slots = gl.allocate_shared_memory(gl.int32, [2 * STAGES, KEY_BLOCK], VECTOR)  # and then the barriers
    addresses = address_of(buffers, 2 * HEADS * 512), address_of(slots, 2 * (HEADS * HEAD_DIM + buffers.numel))
    tiles = Tiles(buffers, slots, addresses[0], addresses[1])
    initialise(tiles)
    gl.warp_specialize(
        [
            (scatter, (tiles, work, queries, scale, q, grad, dkv, 0)),
            (scatter, (tiles, work, queries, scale, q, grad, dkv, 1)),
            (_load, (tiles, work, dkv, prefetched)),
        ],
        [4, 1],
        [240, 24],
    )
