"""Lean on Hopper. Warps share no memory and meet only when a segment ends.

A program walks its segments in steps, and requests the next step's keys as soon as it has used this
one's, and likewise its values, even across the end of a request. So loads are in flight all the
time, and the memory stays busy while a finished segment is stored.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.ampere import mma_v2

from ..._runtime import Strided
from ..._runtime.ptx import uniform
from ..arguments import Inputs, Outputs, Partials
from ..results import forget_record, store_segment
from ..schedule import Schedule, Segment, Work, first_segment, heads_of, is_live, next_segment, tokens_of
from ..scores import LOG2E, apply_mask, finite_shift, heat_of, read_factor, read_mask, scores_of
from .operands import (
    count_along,
    in_channel_order,
    key_layout,
    key_operand,
    load_rows,
    load_tokens,
    product_layout,
    query_operand,
    to_float16,
    unpack,
    value_layout,
    value_operand,
    weight_operand,
)

# Weights are this many powers of two larger, which keeps small ones clear of float16's subnormals.
WEIGHT_SHIFT = constexpr(14.0)


class Form(NamedTuple):
    dim: int
    heads: int  # 8 or 16
    tokens: int  # for each warp in one step
    key_run: int  # the channels that a lane loads at once
    value_run: int
    kv_format: str
    has_cap: bool


class Step(NamedTuple):
    segment: Segment
    token: Any  # the step's first, in its request
    last: Any  # one past the segment's last
    kv_head: Any
    is_first: Any
    is_live: Any


@gluon.jit
def _first_step(schedule: Schedule, segment: Segment, group: tensor) -> Step:
    first, last = tokens_of(schedule, segment)
    live = is_live(schedule, segment)
    return Step(segment, first, last, heads_of(gl.where(live, segment.tile, 0), group)[0], gl.to_tensor(True), live)


@gluon.jit
def _next_step(schedule: Schedule, step: Step, group: tensor, SIZE: constexpr) -> Step:
    if step.is_live & (step.last - step.token <= SIZE):
        step = _first_step(schedule, next_segment(schedule, step.segment), group)
    else:
        step = Step(step.segment, step.token + SIZE, step.last, step.kv_head, gl.to_tensor(False), step.is_live)
    return step


@gluon.jit
def _read_slots(inputs: Inputs, step: Step, FORM: constexpr) -> tensor:
    """Tokens past the end repeat the last one, so that no load of keys or values needs a mask."""
    WARPS: constexpr = gl.num_warps()
    LAYOUT: constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    warp = gl.arange(0, WARPS, gl.SliceLayout(1, LAYOUT))[:, None]
    ahead = warp * FORM.tokens + gl.arange(0, FORM.tokens, gl.SliceLayout(0, LAYOUT))[None, :]
    if inputs.indices is None:
        tokens = step.token + gl.minimum(ahead, step.last - step.token - 1)
        return gl.where(step.is_live & (step.last > step.token), tokens, 0)
    else:
        indices = inputs.indices + step.segment.begin + step.token + gl.minimum(ahead, step.last - step.token - 1)
        return gl.load(indices, step.is_live & (step.last > step.token), 0).to(gl.int32)


@gluon.jit
def _load_cache(
    inputs: Inputs, cache: Strided, slots: tensor, step: Step, LAYOUT: constexpr, WORDS: constexpr
) -> tensor:
    """Even a step that is not live has a request of the batch, so its sequence exists."""
    if inputs.indices is None:
        first = cache.data + (step.segment.request // inputs.queries).to(gl.int64) * cache.strides[2]
        return load_tokens(Strided(first, cache.strides), slots, step.kv_head, LAYOUT, WORDS)
    else:
        return load_tokens(cache, slots, step.kv_head, LAYOUT, WORDS)


@gluon.jit
def _load_mask(inputs: Inputs, step: Step, FORM: constexpr) -> tensor:
    """[warps, tokens, 1], laid out as the scores are."""
    WARPS: constexpr = gl.num_warps()
    LAYOUT: constexpr = product_layout(WARPS)
    ahead = count_along(0, WARPS, LAYOUT) * FORM.tokens + count_along(1, FORM.tokens, LAYOUT)
    exists = step.is_live & (ahead < step.last - step.token)
    return read_mask(inputs, step.segment.request, step.token + ahead, exists, None)


@gluon.jit
def _load_queries(inputs: Inputs, step: Step, FORM: constexpr) -> tensor:
    LAYOUT: constexpr = key_layout(gl.num_warps(), FORM.key_run // 2)
    _, first_head, heads = heads_of(gl.where(step.is_live, step.segment.tile, 0), inputs.group)
    head = first_head + gl.minimum(count_along(1, FORM.heads, LAYOUT), heads - 1)
    request = step.segment.request + 0 * count_along(0, gl.num_warps(), LAYOUT)
    return load_rows(inputs.q, request, head, LAYOUT, FORM.dim // 2)


@gluon.jit
def _uniform_segment(segment: Segment) -> Segment:
    """So that the walk through the steps can use uniform registers."""
    tile, request, begin, length, anchor = segment
    high, low = uniform((anchor >> 32).to(gl.int32)), uniform(anchor.to(gl.int32))
    anchor = high.to(gl.int64) << 32 | low.to(gl.uint32).to(gl.int64)
    return Segment(uniform(tile), uniform(request), uniform(begin), uniform(length), anchor)


@gluon.jit
def _combine_warps(out: tensor, top: tensor, total: tensor) -> Any:
    """From [warps, heads, channels] and twice [warps, 1, heads] to the normalised output and its log-sum-exp."""
    WARPS: constexpr = out.shape[0]
    HEADS: constexpr = out.shape[1]
    DIM: constexpr = out.shape[2]
    RUN: constexpr = min(4, HEADS * DIM // (32 * WARPS))
    LANES: constexpr = min(DIM // RUN, 32)
    SUMMING: constexpr = gl.BlockedLayout(
        [1, 1, RUN], [1, 32 // LANES, LANES], [1, WARPS * LANES * RUN // DIM, DIM // (LANES * RUN)], [2, 1, 0]
    )
    outs = gl.allocate_shared_memory(gl.float32, out.shape, gl.SwizzledSharedLayout(4, 2, 4, [2, 1, 0]), out)
    PLAIN: constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    tops = gl.allocate_shared_memory(gl.float32, [WARPS, HEADS, 1], PLAIN, top.permute((0, 2, 1)))
    totals = gl.allocate_shared_memory(gl.float32, [WARPS, HEADS, 1], PLAIN, total.permute((0, 2, 1)))
    top = tops.load(SUMMING)
    shift = finite_shift(gl.max(top, 0, keep_dims=True))
    factors = gl.exp2(top - shift)
    total = gl.sum(totals.load(SUMMING) * factors, 0)
    out = gl.sum(outs.load(SUMMING) * factors, 0)
    # A request without tokens has read slot 0, which may hold anything.
    return gl.where(total == 0.0, 0.0, out / total), (gl.max(top, 0) + gl.log2(total * 2.0**-WEIGHT_SHIFT)) / LOG2E


@gluon.jit(do_not_specialize=["work"])
def attend_lean(inputs: Inputs, outputs: Outputs, partials: Partials, work: Work, FORM: constexpr) -> None:
    WARPS: constexpr = gl.num_warps()
    STEP: constexpr = WARPS * FORM.tokens
    PRODUCTS: constexpr = product_layout(WARPS)
    PER_WORD: constexpr = 2 if FORM.kv_format == "" else 4
    WORDS: constexpr = FORM.dim // PER_WORD
    KEYS: constexpr = key_layout(WARPS, FORM.key_run // PER_WORD)
    VALUES: constexpr = value_layout(WARPS, FORM.tokens, WORDS, FORM.value_run // PER_WORD)
    KV_FORMAT: constexpr = FORM.kv_format
    DIM: constexpr = FORM.dim
    HEADS: constexpr = FORM.heads
    TOKENS: constexpr = FORM.tokens
    QUERY_TYPE: constexpr = inputs.q.data.dtype.element_ty
    OPERAND_TYPE: constexpr = QUERY_TYPE if KV_FORMAT == "" else gl.float16

    gl.inline_asm_elementwise("griddepcontrol.launch_dependents;", "=r", [], gl.int32, False, 1)
    forget_record(partials)
    lanes = gl.arange(0, 32 * WARPS, gl.BlockedLayout([1], [32], [WARPS], [0]))
    schedule, segment = first_segment(inputs.indptr, work, lanes)
    segment = _uniform_segment(segment)
    step = _first_step(schedule, segment, inputs.group)
    slots = _read_slots(inputs, step, FORM)
    q = _load_queries(inputs, step, FORM)
    following = _next_step(schedule, step, inputs.group, STEP)
    next_slots = _read_slots(inputs, following, FORM)
    k = _load_cache(inputs, inputs.k, slots, step, KEYS, WORDS)
    v = _load_cache(inputs, inputs.v, slots, step, VALUES, WORDS)
    if inputs.mask is not None:
        entries = _load_mask(inputs, step, FORM)

    out = gl.zeros([WARPS, DIM, HEADS], gl.float32, PRODUCTS)
    top = gl.full([WARPS, 1, HEADS], float("-inf"), gl.float32, PRODUCTS)
    total = gl.zeros([WARPS, 8, HEADS], gl.float32, PRODUCTS)  # each lane's own tokens
    unscale = gl.full_like(top, 1.0)
    k_factor, heat = read_factor(inputs.k_factor), 1.0
    while step.is_live:
        slots, after = next_slots, _next_step(schedule, following, inputs.group, STEP)
        next_slots = _read_slots(inputs, after, FORM)
        if step.is_first:
            heat = heat_of(inputs, step.segment.length) * LOG2E
            if OPERAND_TYPE != QUERY_TYPE:
                q, factors = to_float16(q)
                unscale = gl.convert_layout(factors.permute((0, 2, 1)), PRODUCTS)

        products = gl.zeros([WARPS, TOKENS, HEADS], gl.float32, PRODUCTS)
        queries = query_operand(unpack(q, OPERAND_TYPE, ""), FORM.key_run)
        products = mma_v2(key_operand(unpack(k, OPERAND_TYPE, KV_FORMAT), FORM.key_run), queries, products)
        k = _load_cache(inputs, inputs.k, slots, following, KEYS, WORDS)
        if following.is_first:
            q = _load_queries(inputs, following, FORM)

        ahead = count_along(0, WARPS, PRODUCTS) * TOKENS + count_along(1, TOKENS, PRODUCTS)
        scores = scores_of(inputs, products * unscale, k_factor, heat, FORM.has_cap)
        if inputs.mask is not None:
            scores = apply_mask(scores, entries, LOG2E)
            entries = _load_mask(inputs, following, FORM)
        scores = gl.where(ahead < step.last - step.token, scores, float("-inf"))
        new_top = gl.maximum(top, gl.max(scores, 1, keep_dims=True))
        shift = finite_shift(new_top)
        decay, weights = gl.exp2(top - shift), gl.exp2(scores - shift + WEIGHT_SHIFT)
        top = new_top
        lane_sums = gl.sum(weights.reshape([WARPS, TOKENS // 8, 8, HEADS]), 1)
        total = total * decay + gl.convert_layout(lane_sums, PRODUCTS, assert_trivial=True)
        values = value_operand(unpack(v, OPERAND_TYPE, KV_FORMAT), FORM.value_run)
        out = mma_v2(values, weight_operand(weights.to(OPERAND_TYPE)), out * decay)
        v = _load_cache(inputs, inputs.v, slots, following, VALUES, WORDS)

        if step.last - step.token <= STEP:
            result, log = _combine_warps(in_channel_order(out, FORM.value_run), top, gl.sum(total, 1, keep_dims=True))
            row = gl.arange(0, HEADS, gl.SliceLayout(1, result.type.layout))[:, None]
            channel = gl.arange(0, DIM, gl.SliceLayout(0, result.type.layout))[None, :]
            store_segment(outputs, partials, schedule, step.segment, inputs.group, row, channel, result, log, DIM)
            out, top, total = gl.zeros_like(out), gl.full_like(top, float("-inf")), gl.zeros_like(total)
        step, following = following, after
