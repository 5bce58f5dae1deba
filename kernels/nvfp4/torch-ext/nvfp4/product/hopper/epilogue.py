"""From a tile's [128, rows] sums to their place in the result, in strips through shared memory."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..._runtime import address
from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import opaque
from ..results import Output, load_terms
from ..widen import MISSING_FACTOR
from .fragments import LINES, THREADS
from .jobs import Job
from .products import as_matrix

_start_bulk_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global


@gluon.constexpr_function
def _stored_layout(columns: int, bits: int) -> gl.BlockedLayout:
    across = columns * bits // 128
    return gl.BlockedLayout([1, 128 // bits], [32 // across, across], [8, 1], [1, 0])


@gluon.constexpr_function
def _strip_rows(rows: int, bits: int) -> int:
    """A strip has up to 16 KiB, or half of that beside the tallest tiles' stages."""
    padded = rows if rows == 16 else rows + -rows % 32
    return min(padded & -padded, (1024 if rows <= 256 else 512) // bits)


@gluon.jit
def terms_of(job: Job, output: Output, TILE: constexpr) -> gl.tuple:
    """Each column's factor and bias. Loaded before the products, they cost no wait after them."""
    if TILE.columns == LINES:
        column = gl.arange(0, LINES, gl.SliceLayout(1, THREADS))[:, None]
    else:
        column = gl.arange(0, TILE.columns, gl.SliceLayout(0, _stored_layout(TILE.columns, 32)))[None, :]
    return load_terms(output.target, job.column + column, output.columns, MISSING_FACTOR)


@gluon.jit
def _stage(sums: gl.tuple, terms: gl.tuple, slot: shared_memory_descriptor, NUMBER: constexpr) -> None:
    """One strip, with its factor and bias if those are given."""
    IS_TRANSPOSED: constexpr = slot.shape[0] == LINES
    COUNT: constexpr = slot.shape[1 if IS_TRANSPOSED else 0] // 4
    strip = ()
    for i in gl.static_range(NUMBER * COUNT, (NUMBER + 1) * COUNT):
        strip += (sums[i] if terms is None else sums[i] * terms[0] + terms[1],)
    (slot if IS_TRANSPOSED else slot.permute((1, 0))).store(as_matrix(strip).to(slot.dtype))


@gluon.jit
def store(
    sums: gl.tuple, terms: gl.tuple, job: Job, output: Output, staging: shared_memory_descriptor, TILE: constexpr
) -> None:
    STRIP: constexpr = staging.shape[1]
    STORED: constexpr = _stored_layout(TILE.columns, staging.dtype.primitive_bitwidth)
    column = job.column + gl.arange(0, TILE.columns, gl.SliceLayout(0, STORED))[None, :]
    # Opaque, or each strip's rows would be computed before the products, and spilled.
    row = opaque(job.row + gl.arange(0, STRIP, gl.SliceLayout(1, STORED)))[:, None]
    out = output.target.out
    pointers = address(out, (row,)) + column
    end = gl.minimum(output.rows, job.row + TILE.rows) if TILE.rows % STRIP else output.rows
    sums += sums[: (STRIP - TILE.rows % STRIP) % STRIP // 4]  # any values, to fill the last strip
    for i in gl.static_range(len(sums) * 4 // STRIP):
        slot = staging.index(i % staging.shape[0])
        if TILE.columns == LINES:
            _stage(sums, terms, slot, i)
            values = slot.load(STORED)
        else:
            _stage(sums, None, slot, i)
            values = (slot.slice(0, 64, 1).load(STORED) + slot.slice(64, 64, 1).load(STORED)) * terms[0] + terms[1]
        gl.store(pointers, values, (column < output.columns) & (row < end - i * STRIP))
        pointers += STRIP * gl.to_tensor(out.strides[0]).to(gl.int64)


@gluon.jit
def store_transposed(
    sums: gl.tuple, terms: gl.tuple, job: Job, transposed: tensor_descriptor, staging: shared_memory_descriptor
) -> None:
    """By TMA, in rounds that fill the slots. The next tile's products run while the last round leaves."""
    SLOTS: constexpr = staging.shape[0]
    STRIP: constexpr = staging.shape[2]
    COUNT: constexpr = 4 * len(sums) // STRIP
    for first in gl.static_range(0, COUNT, SLOTS):
        tma.store_wait(0 if first == 0 else SLOTS - min(SLOTS, COUNT - first))
        sync_warps()
        for i in gl.static_range(first, min(first + SLOTS, COUNT)):
            _stage(sums, terms, staging.index(i - first), i)
        fence_async_shared()
        sync_warps()
        for i in gl.static_range(first, min(first + SLOTS, COUNT)):
            _start_bulk_store(transposed, [job.column, job.row + i * STRIP], staging.index(i - first))


@gluon.jit
def new_staging(output: Output, transposed: tensor_descriptor, TILE: constexpr) -> shared_memory_descriptor:
    """Slots for strips of [rows, 128], or for TMA's boxes."""
    DTYPE: constexpr = output.target.out.data.dtype.element_ty if TILE.columns == LINES else gl.float32
    BITS: constexpr = DTYPE.primitive_bitwidth
    SHAPE: constexpr = [_strip_rows(TILE.rows, BITS), LINES] if transposed is None else transposed.block_type.shape
    SLOTS: constexpr = TILE.staging * 1024 // (SHAPE[0] * SHAPE[1] * BITS // 8)
    return gl.allocate_shared_memory(DTYPE, [SLOTS, SHAPE[0], SHAPE[1]], gl.NVMMASharedLayout(128, BITS, 2))


@gluon.jit
def finish_storing() -> None:
    """Shared memory must outlive the stores that read it."""
    tma.store_wait(0)
