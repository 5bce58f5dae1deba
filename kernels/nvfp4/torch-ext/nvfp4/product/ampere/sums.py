"""The main loop: a tile's float32 sums of `weights @ x.T`, from any rows of 16-bit activations and any 128 of weights.

All warps copy stages of both into shared memory, a few stages ahead. A step is 64 of the depth. Each of the four
threads that share a row takes one block of it, from both sides, so x needs no launch to arrange it.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..._runtime.gluon import sync_warps
from ..widen import STEP, widen_scale, widen_values
from . import layouts
from .layouts import COLUMNS
from .stages import Copies, Stages, start_stage

# So few rows cost less to move, in registers, than the arranged order saves.
_MOST_ARRANGED_ROWS = constexpr(16)


@gluon.jit
def _weights(stages: Stages, stage: tensor, blocks: tensor, FIRST: constexpr, TILE: constexpr) -> tensor:
    """[part, column, k] for the steps from FIRST of a stage, from whose start `blocks` remain."""
    PARTS: constexpr = TILE.parts
    WORDS: constexpr = layouts.words(PARTS, TILE.across)
    THREADS: constexpr = gl.SliceLayout(3, WORDS)
    LINES: constexpr = gl.SliceLayout(2, THREADS)
    words = stages.codes.index(stage).slice(FIRST * 8, PARTS * 8, 1).load(layouts.codes(PARTS, TILE.across))
    words = gl.convert_layout(words.reshape(COLUMNS, PARTS, 4, 2).permute(1, 0, 2, 3), WORDS, assert_trivial=True)
    scales = stages.scales.index(stage).slice(FIRST, PARTS, 0).load(layouts.scales(PARTS, TILE.across))
    scales = scales.reshape(PARTS, 32, 4).permute(0, 2, 1).reshape(PARTS, COLUMNS)
    scales = gl.convert_layout(scales, LINES, assert_trivial=True)[:, :, None]
    thread = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(1, THREADS)))[None, None, :]
    step = FIRST + gl.arange(0, PARTS, gl.SliceLayout(1, LINES))[:, None, None]
    scale = widen_scale(scales, thread, step * 4 + thread < blocks, stages.x.dtype)
    values = widen_values(words, scale[:, :, :, None], TILE.rows <= _MOST_ARRANGED_ROWS)
    # From [part, column, thread, word, pair, half].
    return values.permute(0, 1, 3, 4, 2, 5).reshape(PARTS, COLUMNS, STEP)


@gluon.jit
def _activations(stages: Stages, stage: tensor, FIRST: constexpr, TILE: constexpr) -> tensor:
    """[part, k, row], in the weights' order."""
    x = stages.x.index(stage).slice(FIRST * STEP, TILE.parts * STEP, 1)
    x = x.load(layouts.activations(TILE.parts, TILE.across, TILE.rows))
    if TILE.rows <= _MOST_ARRANGED_ROWS:
        x = x.reshape(TILE.rows, TILE.parts * 8, 2, 4).permute(0, 1, 3, 2)
    # From [row, part, thread, pair, half].
    return x.reshape(TILE.rows, TILE.parts, 4, 8, 2).permute(1, 3, 2, 4, 0).reshape(TILE.parts, STEP, TILE.rows)


@gluon.jit
def sums_of_tile(
    stages: Stages, copies: Copies, first: tensor, last: tensor, TILE: constexpr, ALIGNMENT: constexpr
) -> tensor:
    """[part, column, row], too small by MISSING_FACTOR, over the depth from `first`, a multiple of 64, to `last`."""
    COUNT: constexpr = TILE.stages
    TURNS: constexpr = TILE.steps // TILE.parts
    PRODUCT: constexpr = gl.NVMMADistributedLayout([2, 0], [TILE.parts, TILE.across, 1], [1, 16, 8])
    blocks = last // 16
    for ahead in gl.static_range(COUNT - 1):
        start_stage(stages, ahead, copies, first // STEP + ahead * TILE.steps, blocks, ALIGNMENT)

    sums = gl.full([TILE.parts, COLUMNS, TILE.rows], 0, gl.float32, PRODUCT)
    stage, free = gl.to_tensor(0), gl.to_tensor(COUNT - 1)
    for step in range(first // STEP, gl.cdiv(last, STEP), TILE.steps):
        async_copy.wait_group(COUNT - 2)
        sync_warps()  # every warp's copies have landed, and the stage before this one has been read
        for turn in gl.static_range(TURNS):
            left = _weights(stages, stage, blocks - 4 * step, turn * TILE.parts, TILE)
            if turn == 0:  # while those reads are on their way
                start_stage(stages, free, copies, step + (COUNT - 1) * TILE.steps, blocks, ALIGNMENT)
            right = _activations(stages, stage, turn * TILE.parts, TILE)
            left = gl.convert_layout(left, gl.DotOperandLayout(0, PRODUCT, 2), assert_trivial=True)
            right = gl.convert_layout(right, gl.DotOperandLayout(1, PRODUCT, 2), assert_trivial=True)
            sums = mma_v2(left, right, sums)
        stage, free = gl.where(stage == COUNT - 1, 0, stage + 1), stage
    async_copy.wait_group(0)
    sync_warps()  # the last copies write zeros, where the caller may now put something else
    return sums
