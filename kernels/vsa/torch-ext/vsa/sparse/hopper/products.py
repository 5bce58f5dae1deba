"""One warpgroup's matrix products, and their register layouts."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma

from ..._runtime.gluon import sync_warps
from ...rows import Rows
from ..plans import TILE, Plan
from ..tiles import Place, load_tile
from .fetch import tile_layout, width_of


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.constexpr_function
def memory_layout(dim: int) -> gl.BlockedLayout:
    """Sixteen contiguous bytes to a thread."""
    return gl.BlockedLayout([1, 8], [256 // width_of(dim), width_of(dim) // 8], [4, 1], [1, 0])


SCORES = constexpr(product_layout(TILE.value))


@gluon.jit
def coordinates(DIM: constexpr, ROWS: constexpr = TILE) -> Any:
    """A tile's rows and channels, in the `memory_layout`."""
    row = gl.arange(0, ROWS, gl.SliceLayout(1, memory_layout(DIM)))
    return row[:, None], gl.arange(0, width_of(DIM), gl.SliceLayout(0, memory_layout(DIM)))[None, :]


@gluon.jit
def load_own(x: Rows, place: Place, DIM: constexpr, ROWS: constexpr = TILE) -> tensor:
    row, channel = coordinates(DIM, ROWS)
    return load_tile(x, place, row, channel, DIM)


@gluon.jit
def _in_shared_memory(own: tensor) -> shared_memory_descriptor:
    left = gl.allocate_shared_memory(own.dtype, own.shape, tile_layout(2), own)
    fence_async_shared()
    sync_warps()  # a warp's products read rows that others stored
    return left


@gluon.jit
def as_left_side(own: tensor, free_stage: shared_memory_descriptor) -> Any:
    """For `start_scores`: in registers, unless it has the shape of the weights.

    ptxas would give both the same registers, and so lose this tile after one step.
    """
    if own.shape[1] == TILE:
        left = _in_shared_memory(own)
    else:
        # Scratch for the rearrangement would cost a multiprocessor one of its programs.
        free_stage.store(own)
        left = free_stage.load(gl.DotOperandLayout(0, SCORES, 2))
        fence_async_shared()  # TMA writes the stage next
    return left


@gluon.jit
def zero_tile(DIM: constexpr) -> tensor:
    return gl.zeros([TILE, width_of(DIM)], gl.float32, product_layout(width_of(DIM)))


@gluon.jit
def start_scores(left: gl.base_value, right: shared_memory_descriptor) -> Any:
    return warpgroup_mma(left, right.permute((1, 0)), zero_tile(TILE), use_acc=False, is_async=True)


@gluon.jit
def as_operand(weights: tensor, right: shared_memory_descriptor) -> tensor:
    """Rounded, for a product with `right`."""
    LAYOUT: constexpr = gl.DotOperandLayout(0, product_layout(right.shape[1]), 2)
    return gl.convert_layout(weights.to(right.dtype), LAYOUT, assert_trivial=True)


@gluon.jit
def along_rows(x: tensor, like: tensor) -> tensor:
    return gl.convert_layout(x, gl.SliceLayout(1, like.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def fill_gaps(scores: tensor, plan: Plan, tile: tensor, FILLING: constexpr) -> tensor:
    """Replace the columns that stand for no row."""
    sizes = 0
    for chunk in gl.static_range(4):
        sizes |= (gl.load(plan.entries + 4 * tile + chunk) & 31) << 8 * chunk
    column = gl.arange(0, TILE, gl.SliceLayout(0, SCORES))
    return gl.where((column % 16 < (sizes >> column // 16 * 8 & 31))[None, :], scores, FILLING)
