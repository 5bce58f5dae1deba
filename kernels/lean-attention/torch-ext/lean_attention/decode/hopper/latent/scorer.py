"""The scorer: one warpgroup that multiplies the queries by each block of keys, and exponentiates."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma_wait

from ...._runtime.gluon import sync_warps
from ...._runtime.ptx import opaque
from ...._runtime.ring import receive
from ...arguments import Inputs
from ...nvidia.operands import float16_factors, scale_to_float16, unpack
from ...schedule import Schedule, Segment, is_live, next_segment
from ...scores import LOG2E, finite_shift, heat_of, read_factor, scores_of
from .products import add_product, any_exceeds, by_head, count_along, new_sums
from .protocol import (
    DECAY,
    LOG,
    ROLE_WARPS,
    TOKENS,
    TOTAL,
    VECTOR,
    Handover,
    Stages,
    brings_queries,
    count_blocks,
    note_of,
    rest_of,
    signal_filled,
    signal_free,
    weights_of,
)

# A weight is 2 ** (score - base). A new base makes a head's largest 2**7, which keeps small ones clear of float16's
# subnormals, and it stays until a weight would pass 2**15. So few blocks need a maximum, or rescale the output.
_FRESH, _LARGEST = constexpr(7.0), constexpr(15.0)
_BARRIER = constexpr(15)


@gluon.jit
def _beside(by_heads: tensor, x: tensor) -> tensor:
    return gl.convert_layout(by_heads, gl.SliceLayout(1, x.type.layout), assert_trivial=True)[:, None]


@gluon.jit
def _pairs(rows: shared_memory_descriptor) -> tensor:
    """As words, so that one instruction takes two values."""
    values = rows.load(gl.BlockedLayout([1, 8], [4, 8], [ROLE_WARPS, 1], [1, 0]))
    words = gl.inline_asm_elementwise("mov.b32 $0, $2; mov.b32 $1, $2;", "=r,=r,r", [values], gl.int32, True, 2)
    return gl.split(words.reshape([rows.shape[0], rows.shape[1] // 2, 2]))[0]


@gluon.jit
def _larger_pair(a: tensor, b: tensor) -> tensor:
    return gl.inline_asm_elementwise("max.xorsign.abs.bf16x2 $0, $1, $2;", "=r,r,r", [a, b], gl.int32, True, 1)


@gluon.jit
def _to_float16(queries: Stages, factors: shared_memory_descriptor, FORM: constexpr) -> None:
    """Bring bfloat16 queries to the widened keys' type in place, and note each head's factor back."""
    HEADS: constexpr = FORM.heads
    for first in gl.static_range(0, HEADS, 16):
        parts = (queries.lead.index(0).slice(first, 16, 0),)
        words = (_pairs(parts[0]),)
        # In two steps, so that a thread has four short chains of comparisons.
        largest = gl.reduce(gl.reduce(words[0].reshape([16, FORM.lead // 64, 32]), 1, _larger_pair), 1, _larger_pair)
        if FORM.rest > 0:
            parts += (rest_of(queries, 0, FORM).slice(first, 16, 0),)
            words += (_pairs(parts[1]),)
            others = gl.convert_layout(gl.reduce(words[1], 1, _larger_pair), largest.type.layout, assert_trivial=True)
            largest = _larger_pair(largest, others)
        factor, back = float16_factors(gl.maximum(largest >> 7 & 0xFF, largest >> 23 & 0xFF))
        for i in gl.static_range(len(parts)):
            scaled = scale_to_float16(words[i], _beside(factor, words[i]))
            parts[i].store(unpack(scaled.reshape([1, 16, scaled.shape[1]]), gl.float16, "").reshape(parts[i].shape))
        factors.slice(first, 16, 0).store(back)
    fence_async_shared()
    sync_warps()


@gluon.jit
def _by_thread(x: tensor, FORM: constexpr) -> tensor:
    """[heads, the threads that share a head, each one's own tokens]"""
    HEADS: constexpr = FORM.heads
    if FORM.is_transposed:
        return x.reshape([HEADS, 4, 2, 8]).permute((0, 1, 3, 2)).reshape([HEADS, 32, 2])
    else:
        return x.reshape([HEADS, 8, 4, 2]).permute((0, 2, 1, 3)).reshape([HEADS, 4, 16])


@gluon.jit
def score(
    queries: Stages,
    keys: Stages,
    handover: Handover,
    inputs: Inputs,
    schedule: Schedule,
    segment: Segment,
    FORM: constexpr,
) -> None:
    HEADS: constexpr = FORM.heads
    RESCALES: constexpr = queries.lead.dtype != inputs.q.data.dtype.element_ty
    factors = gl.allocate_shared_memory(gl.float32, [HEADS], VECTOR)
    k_factor, zeros = read_factor(inputs.k_factor), by_head(new_sums(TOKENS, FORM), FORM)
    EACH_HEAD: constexpr = gl.SliceLayout(1, zeros.type.layout)
    requests, item = 0, 0
    while is_live(schedule, segment):
        if brings_queries(segment, item):
            receive(queries.ring, requests)
            if RESCALES:
                _to_float16(queries, factors, FORM)
        unscale = factors.load(EACH_HEAD)[:, None] if RESCALES else 1.0
        heat = heat_of(inputs, segment.length) * LOG2E
        base, totals = gl.full([HEADS], float("-inf"), gl.float32, EACH_HEAD), gl.sum(_by_thread(zeros, FORM), 2)
        for block in range(count_blocks(segment)):
            stage, left = receive(keys.ring, item), segment.last - segment.first - block * TOKENS
            if FORM.kv_format != "":
                fence_async_shared()  # for the loader's stores
            lead, only = keys.lead.index(stage).permute((1, 0)), opaque(0)  # so that no descriptor is hoisted
            products = add_product(queries.lead.index(only), lead, new_sums(TOKENS, FORM), False, FORM)
            if FORM.rest > 0:
                rest = rest_of(keys, stage, FORM).permute((1, 0))
                products = add_product(rest_of(queries, only, FORM), rest, products, True, FORM)
            products = by_head(warpgroup_mma_wait(0, deps=[products]), FORM)
            scores = scores_of(inputs, products * unscale, k_factor, heat, FORM.has_cap)
            if left <= TOKENS:
                scores = gl.where(count_along(scores, 1) < left, scores, float("-inf"))
                if segment.last == segment.length:
                    signal_free(queries, requests)
                    requests += 1

            # After this meeting, no warp reads the keys that the weights replace.
            tops, decay = gl.max(_by_thread(scores, FORM), 2), gl.full_like(base, 1.0)
            if any_exceeds(tops - _beside(base, tops), tops.numel // (32 * ROLE_WARPS), _LARGEST, _BARRIER):
                new_base = gl.maximum(base, gl.convert_layout(gl.max(tops, 1), EACH_HEAD, assert_trivial=True) - _FRESH)
                base, decay = new_base, gl.exp2(base - finite_shift(new_base))
                totals *= _beside(decay, totals)
            weights = gl.exp2(scores - finite_shift(base)[:, None])
            totals += gl.sum(_by_thread(weights, FORM), 2)
            weights_of(keys, stage, FORM).store(weights.to(keys.lead.dtype))
            note_of(handover, stage, DECAY).store(decay)
            if left <= TOKENS:
                total = gl.convert_layout(gl.sum(totals, 1), EACH_HEAD, assert_trivial=True)
                note_of(handover, stage, TOTAL).store(total)
                note_of(handover, stage, LOG).store((base + gl.log2(total)) / LOG2E)
            fence_async_shared()
            signal_filled(handover.ring, stage, 1)
            item += 1
        segment = next_segment(schedule, segment)
