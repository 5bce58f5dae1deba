"""A block's two products, with the keys as their left side: only that can come from registers, and rows may be few.

Codes are read in pairs, as halfwords, and widened to float16, which is exact. The tensor cores' own FP8 products would
keep only 14 bits of each sum, and could not read the values across keys.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from ...._runtime.ptx import opaque
from .shares import KEYS

RUN = constexpr(64)  # halfwords of a key that are widened together
RUNS = constexpr(4)

# $2 holds four adjacent channels.
_ALONG_CHANNELS = constexpr("""{
    .reg .b16 low, high;
    mov.b32 {low, high}, $2;
    cvt.rn.f16x2.e4m3x2 $0, low;
    cvt.rn.f16x2.e4m3x2 $1, high;
}""")
# $2 holds two channels of two keys. $3 clears an absent key, whose NaN would survive a weight of 0.
_ALONG_KEYS = constexpr("""{
    .reg .b32 kept;
    .reg .b16 even, odd;
    and.b32 kept, $2, $3;
    prmt.b32 kept, kept, kept, 0x3120;
    mov.b32 {even, odd}, kept;
    cvt.rn.f16x2.e4m3x2 $0, even;
    cvt.rn.f16x2.e4m3x2 $1, odd;
}""")


@gluon.jit
def widen_channels(halfwords: tensor) -> gl.tuple:
    """The first two and the last two of every four channels. Keys and queries come out in the same order."""
    return gl.inline_asm_elementwise(_ALONG_CHANNELS, "=r,=r,r", [halfwords], (gl.float16,) * 2, True, 2)


@gluon.jit
def _add_scores(
    scores: tensor, keys: shared_memory_descriptor, queries: shared_memory_descriptor, FIRST: constexpr, LEFT: constexpr
) -> tensor:
    WIDTH: constexpr = min(RUN, keys.shape[1])
    zero = opaque(0)  # or all 36 products' descriptors would be kept in registers
    halves = widen_channels(keys.slice(FIRST, WIDTH, 1).load(LEFT))
    for half in gl.static_range(2):
        right = queries.index(half + zero).slice(FIRST, WIDTH, 1).permute((1, 0))
        scores = warpgroup_mma(halves[half], right, scores, is_async=True)
    return warpgroup_mma_wait(2 if queries.shape[1] <= 16 else 0, deps=[scores])


@gluon.jit
def score(keys: gl.tuple, queries: gl.tuple, PRODUCT: constexpr) -> tensor:
    """[keys, rows], from the first 512 channels and the last 64 of each side."""
    LEFT: constexpr = gl.DotOperandLayout(0, PRODUCT, 2)
    ROWS: constexpr = queries[0].shape[1]
    scores = gl.zeros([KEYS, ROWS], gl.float32, PRODUCT)
    for run in gl.static_range(RUNS):
        scores = _add_scores(scores, keys[0], queries[0], run * RUN, LEFT)
    return warpgroup_mma_wait(0, deps=[_add_scores(scores, keys[1], queries[1], 0, LEFT)])


@gluon.jit
def add_values(
    sums: gl.tuple, keys: shared_memory_descriptor, present: tensor, weights: shared_memory_descriptor
) -> gl.tuple:
    """`sums` has a [64, rows] for the even channels of each run, and one for the odd. `weights` is [rows, keys]."""
    LEFT: constexpr = gl.DotOperandLayout(0, sums[0].type.layout, 2)
    OVERLAPS: constexpr = weights.shape[0] <= 16  # more rows leave no registers for a second run
    kept = gl.where(gl.arange(0, KEYS, gl.SliceLayout(0, LEFT)) < present, -1, 0).to(gl.int16)[None, :]
    right, running, added = weights.permute((1, 0)), (), ()
    for run in gl.static_range(RUNS):
        halfwords = keys.slice(run * RUN, RUN, 1).permute((1, 0)).load(LEFT)
        even, odd = gl.inline_asm_elementwise(_ALONG_KEYS, "=r,=r,r,r", [halfwords, kept], (gl.float16,) * 2, True, 2)
        started = (
            warpgroup_mma(even, right, sums[2 * run], is_async=True),
            warpgroup_mma(odd, right, sums[2 * run + 1], is_async=True),
        )
        if not OVERLAPS:
            added += warpgroup_mma_wait(0, deps=started)
        elif run > 0:
            added += warpgroup_mma_wait(2, deps=running)
        running = started
    return added + warpgroup_mma_wait(0, deps=running) if OVERLAPS else added
