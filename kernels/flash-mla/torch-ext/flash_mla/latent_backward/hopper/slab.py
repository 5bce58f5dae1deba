"""Both gradients from a round's weights and slopes; see `rounds`.

A program has one slab of channels of one token's heads. L2's atomics set its pace, so everything else runs beside them:
two *scatterers* take turns with the blocks of keys, one multiplying while the other's atomics drain, and the *gatherer*
loads for all three and sums the queries' gradient.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime import Strided
from ..._runtime.gluon import address_of, sync_warps
from ...latent.hopper.memory import NARROW_PANELS, PANELS, VECTOR
from ..gradients import SLAB, SLABS
from ..rounds import KEY_BLOCK, Round, find_task, in_pass
from .gatherer import Keys, gather
from .protocol import STAGES, Tiles, fetch_tiles, initialise
from .scatterer import ROPE, scatter


@gluon.jit
def _load_heads(
    data: tensor, stride: tensor, first: tensor, heads: tensor, HEADS: constexpr, WIDTH: constexpr
) -> tensor:
    """`stride` counts 8 channels."""
    LAYOUT: constexpr = gl.BlockedLayout([1, 16], [512 // WIDTH, WIDTH // 16], [4, 1], [1, 0])
    head = first + gl.arange(0, HEADS, gl.SliceLayout(1, LAYOUT))[:, None]
    pointers = data + head.to(gl.int64) * stride * 8 + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(gl.multiple_of(pointers, [16, 16]), head < heads, 0.0)


@gluon.jit
def _shuffled(x: tensor) -> shared_memory_descriptor:
    """With channels in such an order that a product leaves each thread runs of four, which one atomic adds."""
    HEADS: constexpr = x.shape[0]
    WIDTH: constexpr = x.shape[1]
    x = x.reshape([HEADS, WIDTH // 16, 4, 2, 2]).permute((0, 1, 3, 2, 4)).reshape([HEADS, WIDTH])
    return gl.allocate_shared_memory(x.dtype, [HEADS, WIDTH], PANELS if WIDTH == SLAB else NARROW_PANELS, x)


@gluon.jit
def differentiate_slab(
    scratch: tensor_descriptor,
    current: Round,
    scale: tensor,
    q: Strided,
    kv: Strided,
    grad: tensor,
    dq: tensor | None,
    dkv: tensor,
    together: tensor,
    HEAD_DIM: constexpr,
) -> None:
    """Strides count 8 channels. `scratch` must come first: `fetch_tiles` finds it by its position.

    So many of a token's slabs are neighbours in the grid as are `together`. The grid's third axis counts passes, of
    which there is one if `dq` is given.
    """
    HEADS: constexpr = scratch.block_type.shape[0]
    DTYPE: constexpr = q.data.dtype.element_ty
    task = find_task(current, gl.program_id(0) // together, HEADS)
    if dq is None:
        task = in_pass(task)
        if task.count == 0:
            return
    slab = gl.program_id(1) * together + gl.program_id(0) % together
    starts = (slab * SLAB, 512 + slab * ROPE)
    first_row = (task.weights.to(gl.int64) - current.scratch.to(gl.int64)) // (2 * KEY_BLOCK)
    # Whatever the heads, these are the largest buffer, and the barriers the smallest but for Triton's own.
    buffers = gl.allocate_shared_memory(DTYPE, [2 * STAGES * 128 // HEADS, HEADS, KEY_BLOCK], PANELS)
    barriers = gl.allocate_shared_memory(gl.int64, [128], VECTOR)
    KEY_ROWS: constexpr = 0 if dq is None else STAGES * KEY_BLOCK
    OTHERS: constexpr = buffers.numel + (KEY_ROWS + HEADS) * (HEAD_DIM // SLABS) + HEADS * SLAB
    blocks = gl.cdiv(task.count, KEY_BLOCK)
    tiles = Tiles(buffers, address_of(barriers, 2 * OTHERS), first_row.to(gl.int32), current.padded_heads, blocks)
    initialise(tiles)
    for block in gl.static_range(STAGES):
        fetch_tiles(tiles, gl.to_tensor(block))

    own, line = q.data + task.token * q.strides[0] * 8, task.token * current.heads
    queries = (_load_heads(own + starts[0], q.strides[1], task.first_head, current.heads, HEADS, SLAB),)
    grads = _load_heads(grad + line * 512 + starts[0], 512 // 8, task.first_head, current.heads, HEADS, SLAB)
    if HEAD_DIM == 576:
        rope = _load_heads(own + starts[1], q.strides[1], task.first_head, current.heads, HEADS, ROPE)
        queries = (_shuffled(queries[0]), _shuffled(rope))
    else:
        queries = (_shuffled(queries[0]),)
    grads = _shuffled(grads)
    fence_async_shared()
    sync_warps()
    gradient = ()
    if dq is not None:
        stages = (gl.allocate_shared_memory(DTYPE, [STAGES, KEY_BLOCK, SLAB], PANELS),)
        if HEAD_DIM == 576:
            stages += (gl.allocate_shared_memory(DTYPE, [STAGES, KEY_BLOCK, ROPE], NARROW_PANELS),)
        gradient = (Keys(stages, kv.data, kv.strides[0]), task, starts, scale, dq + line * HEAD_DIM, current.heads)
    gl.warp_specialize(
        [
            (gather, (tiles, gradient, HEAD_DIM)),
            (scatter, (tiles, queries, grads, task, starts, scale, dkv, HEAD_DIM, 0)),
            (scatter, (tiles, queries, grads, task, starts, scale, dkv, HEAD_DIM, 1)),
        ],
        [4, 4],
        [136, 136],
    )
    barriers._keep_alive()  # only PTX uses them
