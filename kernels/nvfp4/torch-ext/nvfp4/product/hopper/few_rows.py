"""The product of a few rows of 16-bit activations, in one launch, since a launch costs as much as a small layer.

A program has 32 weight rows for itself, and its warps take their spans in turn. Weights and activations go from
global memory straight to registers, in the order that `widen` describes, for warp-level products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..._runtime import Strided
from ..results import finish
from .kernel import Output
from .widen import MISSING_FACTOR, STEP, STEPS_IN_A_SPAN, widen_nibbles, widen_scales

COLUMNS = constexpr(32)
ROWS = constexpr(8)


@gluon.constexpr_function
def _in_runs(run: int, warps: int) -> gl.BlockedLayout:
    """[warp, row, thread, element]: four threads share a row, and each has a run of its elements."""
    return gl.BlockedLayout([1, 1, 1, run], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.jit
def _along(SIZE: constexpr, AXIS: constexpr, LAYOUT: constexpr) -> tensor:
    """Indices along one of four axes."""
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, gl.SliceLayout(3, LAYOUT))))[:, None, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, gl.SliceLayout(3, LAYOUT))))[None, :, None, None]
    elif AXIS == 2:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, LAYOUT))))[None, None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))))[None, None, None, :]


@gluon.jit
def _column(row: tensor) -> tensor:
    """A program's weight rows are 32 apart in runs of 8, as a tile of scales keeps them together."""
    return gl.program_id(0) // 4 * 128 + gl.program_id(0) % 4 * 8 + row // 8 * 32 + row % 8


@gluon.jit
def _chunks(first: tensor, LAYOUT: constexpr) -> tensor:
    """Each thread has one chunk of 64 along the depth."""
    return first + _along(gl.num_warps(), 0, LAYOUT) * 4 + _along(4, 2, LAYOUT)


@gluon.jit
def _blocks(runs: tensor) -> gl.tuple:
    """A chunk's four blocks."""
    SHAPE: constexpr = runs.shape
    even, odd = runs.reshape(SHAPE[0], SHAPE[1], 4, 2, 2, SHAPE[3] // 4).permute(0, 1, 2, 5, 3, 4).split()
    first, third = even.split()
    second, fourth = odd.split()
    return first, second, third, fourth


@gluon.jit
def _load_codes(codes: Strided, columns: tensor, first: tensor, chunks: tensor) -> tensor:
    """Past either edge, weights are read again: their activations are zeros, or their sums are not stored."""
    LAYOUT: constexpr = _in_runs(STEP // 4, gl.num_warps())
    column = gl.minimum(_column(_along(COLUMNS, 1, LAYOUT)), columns - 1)
    halfword = gl.minimum(_chunks(first, LAYOUT), chunks - 1) * (STEP // 4) + _along(STEP // 4, 3, LAYOUT)
    return gl.load(codes.data + column.to(gl.int64) * codes.strides[0] + halfword)


@gluon.jit
def _load_scales(scales: tensor, first: tensor, chunks: tensor) -> gl.tuple:
    """Of a chunk's four blocks. A thread's 16 bytes hold them for its four rows."""
    LAYOUT: constexpr = _in_runs(4, gl.num_warps())
    tile = (gl.program_id(0) // 4).to(gl.int64) * chunks + gl.minimum(_chunks(first, LAYOUT), chunks - 1)
    word = (gl.program_id(0) % 4 * 8 + _along(8, 1, LAYOUT)) * 4 + _along(4, 3, LAYOUT)
    words = gl.load(scales + tile * 128 + word).permute(0, 3, 1, 2).reshape(gl.num_warps(), COLUMNS, 4)
    return widen_scales(gl.convert_layout(words, gl.SliceLayout(3, LAYOUT), assert_trivial=True))


@gluon.jit
def _load_activations(x: Strided, rows: tensor, first: tensor, chunks: tensor) -> tensor:
    LAYOUT: constexpr = _in_runs(STEP, gl.num_warps())
    row, chunk = _along(ROWS, 1, LAYOUT), _chunks(first, LAYOUT)
    pointers = x.data + row.to(gl.int64) * x.strides[0] + (chunk * STEP + _along(STEP, 3, LAYOUT))
    return gl.load(pointers, (row < rows) & (chunk < chunks), 0.0)


@gluon.jit(do_not_specialize=["chunks"])
def multiply_few_rows(x: Strided, codes: Strided, scales: tensor, output: Output, chunks: tensor) -> None:
    WARPS: constexpr = gl.num_warps()
    DTYPE: constexpr = x.data.dtype.element_ty
    BLOCK: constexpr = _in_runs(4, WARPS)
    PRODUCT: constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    sums = gl.zeros([WARPS, COLUMNS, ROWS], gl.float32, PRODUCT)
    for first in range(0, chunks, 4 * WARPS):
        blocks = _blocks(_load_codes(codes, output.columns, first, chunks))
        factors = _load_scales(scales, first, chunks)
        activations = _blocks(_load_activations(x, output.rows, first, chunks))
        for step in gl.static_range(STEPS_IN_A_SPAN):
            block = gl.convert_layout(blocks[step], BLOCK, assert_trivial=True)
            left = widen_nibbles(block, factors[step][:, :, :, None], DTYPE)
            # Both from [warp, row, thread, word, halfword, nibble].
            left = left.reshape(WARPS, COLUMNS, 4, 2, 2, 4).permute(0, 1, 3, 5, 2, 4).reshape(WARPS, COLUMNS, STEP)
            right = activations[step].reshape(WARPS, ROWS, 4, 2, 2, 4).permute(0, 3, 5, 2, 4, 1)
            right = right.reshape(WARPS, STEP, ROWS)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
            right = gl.convert_layout(right, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)
            sums = mma_v2(left, right, sums)

    # Through shared memory, to where each thread adds the warps' sums for its own results.
    SUMMED: constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 32, 1], [1, 1, WARPS], [1, 2, 0])
    totals = gl.sum(gl.convert_layout(sums, SUMMED), 0)
    column = _column(gl.arange(0, COLUMNS, gl.SliceLayout(1, totals.type.layout)))[:, None]
    row = gl.arange(0, ROWS, gl.SliceLayout(0, totals.type.layout))[None, :]
    out = output.target.out
    values = finish(totals, output.target, column, output.columns, MISSING_FACTOR)
    pointers = out.data + row.to(gl.int64) * out.strides[0] + column
    gl.store(pointers, values, (column < output.columns) & (row < output.rows))
