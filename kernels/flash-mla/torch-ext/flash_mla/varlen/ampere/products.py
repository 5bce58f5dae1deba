"""Tiles in shared memory, and products in which each warp has whole rows. A tile is a tuple of pieces; see `pieces`."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..._runtime import Strided
from ..._runtime.gluon import start_load
from ..pieces import PIECE, Rows, are_real, starts_of, width_of


@gluon.constexpr_function
def product_layout(warps: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([2, 0], [warps, 1], [16, 8])


@gluon.constexpr_function
def line_layout(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 8], [4, 8], [warps, 1], [1, 0])


@gluon.constexpr_function
def _swizzled(width: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(8, 64 // width, width // 8, [1, 0])


@gluon.jit
def new_stages(x: Strided, STAGES: constexpr, ROWS: constexpr, CHANNELS: constexpr) -> gl.tuple:
    pieces = ()
    for i in gl.static_range(constexpr(CHANNELS.pieces)):
        pieces += (_new_piece(x.data.dtype.element_ty, STAGES, ROWS, width_of(CHANNELS, i)),)
    return pieces


@gluon.jit
def _new_piece(DTYPE: constexpr, STAGES: constexpr, ROWS: constexpr, WIDTH: constexpr) -> shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [STAGES, ROWS, WIDTH], _swizzled(WIDTH))


@gluon.jit
def at(stages: gl.tuple, stage: tensor) -> gl.tuple:
    pieces = ()
    for i in gl.static_range(len(stages)):
        pieces += (stages[i].index(stage),)
    return pieces


@gluon.jit
def start_tile(tile: gl.tuple, x: Strided, rows: Rows, DIM: constexpr) -> None:
    """Negative positions read as zeros."""
    starts, real = starts_of(x, rows), are_real(rows)[:, None]
    for i in gl.static_range(len(tile)):
        channels = i * PIECE + gl.arange(0, tile[i].shape[1], gl.SliceLayout(0, starts.type.layout))[None, :]
        start_load(tile[i], gl.multiple_of(starts + channels, [16, 16]), real & (channels < DIM))


@gluon.jit
def as_operands(tile: gl.tuple, WANTED: constexpr) -> gl.tuple:
    """Move an own tile into registers, if wanted. `dot_rows` takes it either way."""
    pieces = tile
    if WANTED:
        pieces = ()
        for i in gl.static_range(len(tile)):
            pieces += (tile[i].load(gl.DotOperandLayout(0, product_layout(gl.num_warps()), 2)),)
    return pieces


@gluon.jit
def _zeros(ROWS: constexpr, COLUMNS: constexpr) -> tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(gl.num_warps()))


@gluon.jit
def zero_totals(ROWS: constexpr, CHANNELS: constexpr) -> gl.tuple:
    pieces = ()
    for i in gl.static_range(constexpr(CHANNELS.pieces)):
        pieces += (_zeros(ROWS, width_of(CHANNELS, i)),)
    return pieces


@gluon.jit
def dot_rows(own: gl.tuple, others: gl.tuple) -> tensor:
    products = _zeros(own[0].shape[0], others[0].shape[0])
    for i in gl.static_range(len(own)):
        left = own[i] if isinstance(own[i], tensor) else own[i].load(gl.DotOperandLayout(0, products.type.layout, 2))
        right = others[i].permute((1, 0)).load(gl.DotOperandLayout(1, products.type.layout, 2))
        products = mma_v2(left, right, products)
    return products


@gluon.jit
def add_weighted(totals: gl.tuple, weights: tensor, rows: gl.tuple) -> gl.tuple:
    LAYOUT: constexpr = weights.type.layout
    left, updated = gl.convert_layout(weights.to(rows[0].dtype), gl.DotOperandLayout(0, LAYOUT, 2)), ()
    for i in gl.static_range(len(rows)):
        updated += (mma_v2(left, rows[i].load(gl.DotOperandLayout(1, LAYOUT, 2)), totals[i]),)
    return updated


@gluon.jit
def store_totals(x: Strided, rows: Rows, totals: gl.tuple, factor: tensor, DIM: constexpr) -> None:
    """`rows` are laid out for lines."""
    starts, real = starts_of(x, rows), are_real(rows)[:, None]
    for i in gl.static_range(len(totals)):
        piece = gl.convert_layout((totals[i] * factor).to(x.data.dtype.element_ty), starts.type.layout)
        channels = i * PIECE + gl.arange(0, piece.shape[1], gl.SliceLayout(0, starts.type.layout))[None, :]
        gl.store(gl.multiple_of(starts + channels, [16, 16]), piece, real & (channels < DIM))


@gluon.jit
def new_statistics(STAGES: constexpr, STEP: constexpr) -> shared_memory_descriptor:
    return gl.allocate_shared_memory(gl.float32, [STAGES, 2 * STEP], gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.jit
def start_statistics(stage: shared_memory_descriptor, statistics: tensor, total: tensor, rows: Rows) -> None:
    """A step's logarithms, then its deltas. A query at a negative position has zeros, and so adds nothing."""
    STEP: constexpr = stage.shape[0] // 2
    both = gl.arange(0, 2 * STEP, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    pointers = statistics + (2 * rows.heads + both // STEP).to(gl.int64) * total + (rows.start + rows.first)
    start_load(stage, pointers + both % STEP, both % STEP >= -rows.first)
