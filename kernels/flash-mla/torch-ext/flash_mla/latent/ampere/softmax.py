"""One step of attention. Each of its three parts divides the work its own way, and hands on through shared memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..._runtime.gluon import sync_warps
from ..persistent.results import HEADROOM, NO_BASE
from .layouts import (
    KEYS,
    PIECES,
    SUMS,
    SWIZZLED_64,
    VECTOR,
    by_row,
    down_rows,
    operand,
    scores_layout,
    softmax_layout,
)

_SCORES = constexpr(gl.SwizzledSharedLayout(8, 1, 4, [2, 1, 0]))
_ONE = constexpr(0x3F800000)


class Softmax(NamedTuple):
    base: tensor  # [heads]: weights are 2 ** (score - base), with scores in base 2
    top: tensor  # [heads]: the largest score
    totals: tensor  # [heads, lanes that share one]
    sums: gl.tuple  # of the weighted values, by piece


class Exchange(NamedTuple):
    halves: shared_memory_descriptor  # of the scores; gl.sum across warps would use memory that is not swizzled
    weights: shared_memory_descriptor
    fade: shared_memory_descriptor  # takes earlier sums to the new base


@gluon.jit
def new_exchange(HEADS: constexpr, DTYPE: constexpr) -> Exchange:
    return Exchange(
        gl.allocate_shared_memory(gl.float32, [2, HEADS, KEYS], _SCORES),
        gl.allocate_shared_memory(DTYPE, [1, HEADS, KEYS], SWIZZLED_64),
        gl.allocate_shared_memory(gl.float32, [HEADS], VECTOR),
    )


@gluon.jit
def _lane_sums(weights: tensor) -> tensor:
    """Each thread's own, which needs no shuffle."""
    HEADS: constexpr = weights.shape[0]
    if HEADS == 64:
        return gl.sum(gl.sum(weights.reshape([64, 2, 4, 4]), 3), 1)
    else:
        return gl.sum(weights.reshape([HEADS, 256 // HEADS, HEADS // 8]), 2)


@gluon.jit
def begin(HEADS: constexpr) -> Softmax:
    WEIGHTS: constexpr = gl.SliceLayout(0, softmax_layout(HEADS))
    return Softmax(
        gl.full([HEADS], NO_BASE, gl.float32, gl.SliceLayout(1, WEIGHTS)),
        gl.full([HEADS], float("-inf"), gl.float32, gl.SliceLayout(1, WEIGHTS)),
        _lane_sums(gl.zeros([HEADS, KEYS], gl.float32, WEIGHTS)),
        (gl.zeros([2, HEADS, 64], gl.float32, SUMS),) * PIECES,
    )


@gluon.jit
def score(queries: gl.tuple, pieces: gl.tuple, exchange: Exchange) -> tensor:
    """The products [heads, keys], in the softmax's layout."""
    HEADS: constexpr = queries[0][0].shape[1]
    LAYOUT: constexpr = scores_layout(HEADS)
    zeros = gl.zeros([2, HEADS, KEYS], gl.float32, LAYOUT)
    halves = zeros
    for i in gl.static_range(len(pieces)):
        for j in gl.static_range(len(queries[i])):
            run = queries[i][j]
            keys = pieces[i].slice(j * run.shape[2], run.shape[2], dim=2).permute((0, 2, 1)).load(operand(1, LAYOUT))
            if HEADS == 16 and i > 0:  # a warp has one tile of scores, whose products would each wait for the last
                halves += mma_v2(run, keys, zeros)
            else:
                halves = mma_v2(run, keys, halves)
    exchange.halves.store(halves)
    sync_warps()
    return gl.sum(exchange.halves.load(softmax_layout(HEADS)), 0)


@gluon.jit
def _any_fades(exchange: Exchange) -> tensor:
    """Each warp reads all heads' factors. As integers, one instruction finds their least."""
    fade = exchange.fade.load(gl.BlockedLayout([exchange.fade.shape[0] // 32], [32], [gl.num_warps()], [0]))
    return gl.min(fade.to(gl.int32, bitcast=True), 0) < _ONE


@gluon.jit
def absorb(state: Softmax, scores: tensor, pieces: gl.tuple, exchange: Exchange) -> Softmax:
    """`scores` are in base 2, and -inf where a key is not seen."""
    HEADS: constexpr = scores.shape[0]
    top = gl.max(scores, 1)
    base = gl.where(top - state.base > HEADROOM, top, state.base)
    fade = gl.exp2(state.base - base)
    weights = gl.exp2(scores - base[:, None])
    own_fade = gl.convert_layout(fade, gl.SliceLayout(1, state.totals.type.layout), assert_trivial=True)
    totals = state.totals * own_fade[:, None] + _lane_sums(weights)

    exchange.weights.store(weights.to(pieces[0].dtype)[None, :, :])
    exchange.fade.store(fade)
    sync_warps()
    sums = state.sums
    if HEADS == 16 or _any_fades(exchange):
        factors, faded = down_rows(exchange.fade.load(by_row(SUMS)), SUMS), ()
        for i in gl.static_range(PIECES):
            faded += (sums[i] * factors,)
        sums = faded
    # Sixteen keys at a time, to spare registers.
    for first in gl.static_range(0, KEYS, 16):
        left = exchange.weights.slice(first, 16, dim=2).load(operand(0, SUMS)).broadcast_to([2, HEADS, 16])
        added = ()
        for i in gl.static_range(PIECES):
            added += (mma_v2(left, pieces[i].slice(first, 16, dim=1).load(operand(1, SUMS)), sums[i]),)
        sums = added
    return Softmax(base, gl.maximum(state.top, top), totals, sums)
