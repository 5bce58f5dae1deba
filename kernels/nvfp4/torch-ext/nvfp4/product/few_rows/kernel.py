# mypy: disable-error-code="assignment"
"""The product of a few rows, in one launch with no roles or stages, since those cost as much as a small layer.

A program has 32 weight rows for itself, and its warps take turns along the depth. Weights and activations go from
global memory straight to registers, for warp-level products. Each thread loads runs of two adjacent blocks of both, so
the order of the terms needs no arranging.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ...quantization.decoder import Source
from ...quantization.scales import scale_offsets
from ..results import Output, load_terms
from ..widen import MISSING_FACTOR, unpaired, unstack, widen_scales, widen_two_scales, widen_word

COLUMNS = constexpr(32)
_RUN = constexpr(2)  # in blocks


class Loads(NamedTuple):
    """A constexpr."""

    rows: int  # of a program
    runs: int  # of a thread, in one turn
    alignment: int  # in bytes, of both sides' rows of codes
    layout: int  # of the activations' scales
    has_fp8: bool  # the card converts it


@gluon.constexpr_function
def _in_runs(run: int, warps: int) -> gl.BlockedLayout:
    """[warp, row, thread, element]: four threads share a row, and each has a run of its elements."""
    return gl.BlockedLayout([1, 1, 1, run], [1, 8, 4, 1], [warps, 1, 1, 1], [3, 2, 1, 0])


@gluon.jit
def _along(SIZE: constexpr, AXIS: constexpr, RUN: constexpr) -> tensor:
    """Indices along one of the four axes."""
    LAYOUT: constexpr = _in_runs(RUN, gl.num_warps())
    if AXIS == 0:
        return gl.arange(0, SIZE, gl.SliceLayout(1, gl.SliceLayout(2, gl.SliceLayout(3, LAYOUT))))[:, None, None, None]
    elif AXIS == 1:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(2, gl.SliceLayout(3, LAYOUT))))[None, :, None, None]
    elif AXIS == 2:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(3, LAYOUT))))[None, None, :, None]
    else:
        return gl.arange(0, SIZE, gl.SliceLayout(0, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT))))[None, None, None, :]


@gluon.jit
def column_of(row: tensor) -> tensor:
    """A program's weight rows are 32 apart in runs of 8, as a tile of scales keeps them together."""
    return gl.program_id(0) // 4 * 128 + gl.program_id(0) % 4 * 8 + row // 8 * 32 + row % 8


@gluon.jit
def _row(LOADS: constexpr, RUN: constexpr) -> tensor:
    return gl.program_id(1) * LOADS.rows + _along(LOADS.rows, 1, RUN)


@gluon.jit
def _block(first: tensor, LOADS: constexpr, RUN: constexpr) -> tensor:
    """The first of each thread's run."""
    return first + (_along(gl.num_warps(), 0, RUN) * (4 * LOADS.runs) + _along(4, 2, RUN)) * _RUN


@gluon.jit
def _codes(source: Source, row: tensor, first: tensor, blocks: tensor, LOADS: constexpr) -> tuple[tensor, tensor]:
    """Pointers to a run's four words, and whether each lies within the depth. The roundings only show alignment."""
    WIDTH: constexpr = LOADS.alignment // 4
    word = _block(first, LOADS, 4) * 2 + _along(4, 3, 4)
    starts = source.data.data + row.to(gl.int64) * (source.data.strides[0] // WIDTH * WIDTH)
    return starts + word, word < blocks * 2 // WIDTH * WIDTH


@gluon.jit
def _load_weights(weights: Source, columns: tensor, first: tensor, blocks: tensor, LOADS: constexpr) -> gl.tuple:
    """They are read once, and so should be the first to leave L2. A thread's 16 bytes of scales serve its four rows."""
    row = gl.minimum(column_of(_along(COLUMNS, 1, 4)), columns - 1)
    pointers, is_real = _codes(weights, row, first, blocks, LOADS)
    codes = gl.load(pointers, is_real, eviction_policy="evict_first")
    block = _block(first, LOADS, 4)
    tile = (gl.program_id(0) // 4).to(gl.int64) * ((blocks + 3) // 4) + (block >> 2)
    word = (gl.program_id(0) % 4 * 8 + _along(8, 1, 4)) * 4 + _along(4, 3, 4)
    scales = gl.load(weights.scales + tile * 128 + word, block < blocks, eviction_policy="evict_first")
    scales = scales.permute(0, 3, 1, 2).reshape(gl.num_warps(), COLUMNS, 4, 1)
    return codes, gl.convert_layout(scales, _in_runs(1, gl.num_warps()), assert_trivial=True)


@gluon.jit
def _load_activations(x: Source, rows: tensor, first: tensor, blocks: tensor, LOADS: constexpr) -> gl.tuple:
    if x.scales is None:
        row, column = _row(LOADS, 32), _block(first, LOADS, 32) * 16 + _along(32, 3, 32)
        pointers = x.data.data + row.to(gl.int64) * x.data.strides[0] + column
        return (gl.load(pointers, (row < rows) & (column < blocks * 16), 0.0),)
    else:
        pointers, is_real = _codes(x, _row(LOADS, 4), first, blocks, LOADS)
        codes = gl.load(pointers, is_real & (_row(LOADS, 4) < rows))
        row, block = _row(LOADS, 1), _block(first, LOADS, 1)
        byte = scale_offsets(row.to(gl.uint32), (block & -4).to(gl.uint32), blocks.to(gl.uint32), LOADS.layout)
        return codes, gl.load(x.scales + byte // 4, (row < rows) & (block < blocks))


@gluon.jit
def _values(loaded: gl.tuple, first: tensor, blocks: tensor, LOADS: constexpr, DTYPE: constexpr) -> gl.tuple:
    """For each eight columns of a run, [warp, row, thread, i, j, k] values, where the column is 4 k + 2 i + j."""
    WARPS: constexpr = gl.num_warps()
    ROWS: constexpr = loaded[0].shape[1]
    if len(loaded) == 1:
        return unstack(loaded[0].reshape(WARPS, ROWS, 4, 4, 2, 2, 2).permute(0, 1, 2, 5, 6, 4, 3))
    else:
        block, words, values = _block(first, LOADS, 1), unstack(loaded[0]), ()
        if LOADS.has_fp8:
            scales = widen_scales(loaded[1] >> (block & 3) * 8, blocks - block, DTYPE)[0]
        else:
            scales = widen_two_scales(loaded[1], block & 3, blocks - block, DTYPE)
        for i in gl.static_range(4):
            word = gl.convert_layout(words[i], gl.SliceLayout(3, _in_runs(1, WARPS)), assert_trivial=True)
            pairs = widen_word(word[:, :, :, None], scales, i // 2, DTYPE)
            pairs = gl.join(gl.join(pairs[0], pairs[2]), gl.join(pairs[1], pairs[3])).reshape(WARPS, ROWS, 4, 2, 2)
            values += (unpaired(pairs, DTYPE),)
        return values


@gluon.jit
def _multiply(lefts: gl.tuple, rights: gl.tuple, sums: tensor) -> tensor:
    PRODUCT: constexpr = sums.type.layout
    for i in gl.static_range(4):
        left = lefts[i].permute(0, 1, 3, 4, 2, 5).reshape(gl.num_warps(), COLUMNS, 32)
        right = rights[i].permute(0, 3, 4, 2, 5, 1).reshape(gl.num_warps(), 32, sums.shape[2])
        left = gl.convert_layout(left, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
        right = gl.convert_layout(right, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)
        sums = mma_v2(left, right, sums)
    return sums


@gluon.jit
def sums_of_rows(x: Source, weights: Source, rows: tensor, columns: tensor, blocks: tensor, LOADS: constexpr) -> tensor:
    """[warp, column, row], too small by MISSING_FACTOR for each side that is decoded."""
    WARPS: constexpr = gl.num_warps()
    RUNS: constexpr = LOADS.runs
    DTYPE: constexpr = x.data.data.dtype.element_ty if x.scales is None else gl.float16
    PRODUCT: constexpr = gl.NVMMADistributedLayout([2, 0], [WARPS, 1, 1], [1, 16, 8])
    sums = gl.full([WARPS, COLUMNS, LOADS.rows], 0, gl.float32, PRODUCT)
    for turn in range(0, blocks, WARPS * 4 * _RUN * RUNS):
        lefts, rights = (), ()
        for run in gl.static_range(RUNS):
            lefts += (_load_weights(weights, columns, turn + 4 * _RUN * run, blocks, LOADS),)
            rights += (_load_activations(x, rows, turn + 4 * _RUN * run, blocks, LOADS),)
        for run in gl.static_range(RUNS):
            left = _values(lefts[run], turn + 4 * _RUN * run, blocks, LOADS, DTYPE)
            sums = _multiply(left, _values(rights[run], turn + 4 * _RUN * run, blocks, LOADS, DTYPE), sums)
    return sums


@gluon.jit(do_not_specialize=["blocks"])
def multiply_few_rows(x: Source, weights: Source, output: Output, blocks: tensor, LOADS: constexpr) -> None:
    WARPS: constexpr = gl.num_warps()
    FACTOR: constexpr = MISSING_FACTOR if x.scales is None else MISSING_FACTOR * MISSING_FACTOR
    # Through shared memory, to where each thread adds the warps' sums for its own results.
    SUMMED: constexpr = gl.BlockedLayout([WARPS, 1, 1], [1, 32, 1], [1, 1, WARPS], [1, 2, 0])
    column = column_of(gl.arange(0, COLUMNS, gl.SliceLayout(1, gl.SliceLayout(0, SUMMED))))[:, None]
    factor, bias = load_terms(output.target, column, output.columns, FACTOR)
    sums = sums_of_rows(x, weights, output.rows, output.columns, blocks, LOADS)
    totals, out = gl.sum(gl.convert_layout(sums, SUMMED), 0), output.target.out
    row = gl.program_id(1) * LOADS.rows + gl.arange(0, LOADS.rows, gl.SliceLayout(0, totals.type.layout))[None, :]
    pointers = out.data + row.to(gl.int64) * out.strides[0] + column
    gl.store(pointers, totals * factor + bias, (column < output.columns) & (row < output.rows))
