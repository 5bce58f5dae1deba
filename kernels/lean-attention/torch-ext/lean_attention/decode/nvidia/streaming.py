"""The streaming kernel. Warps share no data until a segment ends.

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
from ..._runtime.gluon import sync_warps
from ..._runtime.ptx import uniform
from ..arguments import Inputs, Outputs, Partials
from ..results import store_segment, write_rows
from ..schedule import TILE_HEADS, Schedule, Segment, Work, heads_of, is_live, next_segment, read_bounds
from ..scores import LOG2E, apply_mask, finite_shift, heat_of, read_factor, read_mask, scores_of
from .operands import (
    count_along,
    in_channel_order,
    key_layout,
    key_operand,
    product_layout,
    query_operand,
    spread_slots,
    to_float16,
    unpack,
    value_layout,
    value_operand,
    weight_operand,
)
from .rows import End, Rows, copy_ends, read_end, request_rows, words_of
from .start import await_inputs, begin

# Weights are this many powers of two larger, which keeps small ones clear of float16's subnormals.
WEIGHT_SHIFT = constexpr(14.0)


class Form(NamedTuple):
    dim: int  # 64 or 128, to which the next two are padded
    key_size: int
    value_size: int
    alignment: int  # of the caches' rows, in bytes
    query_alignment: int
    shifts: bool  # see `rows`
    kv_heads: int  # in a tile. Neighbouring warps take them in turn, with the same tokens
    heads: int  # 8 or 16, for each KV head
    tokens: int  # for each warp in one step
    key_run: int  # the channels that a lane loads at once
    value_run: int
    kv_format: str
    converts_fp8: bool  # whether the GPU has an instruction that widens it
    overlaps: bool
    has_cap: bool


class Step(NamedTuple):
    segment: Segment
    token: Any  # the step's first, in its request
    kv_head: Any
    is_first: Any
    is_live: Any


@gluon.constexpr_function
def _cache_rows(form: Form, warps: int, are_keys: bool) -> Rows:
    size = 1 if form.kv_format else 2
    channels, run, lanes = (form.key_size, form.key_run, 4) if are_keys else (form.value_size, form.value_run, 8)
    words, run = form.dim * size // 4, run * size // 4
    at_once = run * lanes if form.shifts else words
    layout = key_layout(warps, run) if are_keys else value_layout(warps, form.tokens, at_once, run)
    shifting = (run, 0b00011 if are_keys else 0b11100) if form.shifts else ()
    return Rows(layout, words, channels * size, form.alignment, *shifting)


@gluon.constexpr_function
def _query_rows(form: Form, warps: int) -> Rows:
    return Rows(key_layout(warps, form.key_run // 2), form.dim // 2, 2 * form.key_size, form.query_alignment)


@gluon.jit
def _first_step(schedule: Schedule, segment: Segment, group: tensor) -> Step:
    live = is_live(schedule, segment)
    kv_head = heads_of(gl.where(live, segment.tile, 0), group, TILE_HEADS)[0]
    return Step(segment, segment.first, kv_head, gl.to_tensor(True), live)


@gluon.jit
def _next_step(schedule: Schedule, step: Step, group: tensor, SIZE: constexpr) -> Step:
    if step.is_live & (step.segment.last - step.token <= SIZE):
        step = _first_step(schedule, next_segment(schedule, step.segment), group)
    else:
        step = Step(step.segment, step.token + SIZE, step.kv_head, gl.to_tensor(False), step.is_live)
    return step


@gluon.jit
def _read_slots(inputs: Inputs, step: Step, FORM: constexpr) -> tensor:
    """Tokens past the end repeat the last one, so that no load of keys or values needs a mask."""
    WARPS: constexpr = gl.num_warps()
    LAYOUT: constexpr = gl.BlockedLayout([1, 1], [1, 32], [WARPS, 1], [1, 0])
    warp = gl.arange(0, WARPS, gl.SliceLayout(1, LAYOUT))[:, None]
    ahead = warp // FORM.kv_heads * FORM.tokens + gl.arange(0, FORM.tokens, gl.SliceLayout(0, LAYOUT))[None, :]
    if inputs.indices is None:
        tokens = step.token + gl.minimum(ahead, step.segment.last - step.token - 1)
        return gl.where(step.is_live & (step.segment.last > step.token), tokens, 0)
    else:
        indices = (
            inputs.indices + step.segment.begin + step.token + gl.minimum(ahead, step.segment.last - step.token - 1)
        )
        return gl.load(indices, step.is_live & (step.segment.last > step.token), 0).to(gl.int32)


@gluon.jit
def _load_cache(
    inputs: Inputs, cache: Strided, end: End, slots: tensor, step: Step, ROWS: constexpr, FORM: constexpr
) -> Any:
    """Even a step that is not live has a request of the batch, so its sequence exists."""
    LAYOUT: constexpr = ROWS.layout
    head = step.kv_head * FORM.kv_heads
    if FORM.kv_heads > 1:
        head += count_along(0, gl.num_warps(), LAYOUT) % FORM.kv_heads
    place = (spread_slots(slots, LAYOUT), head)
    if inputs.indices is None:
        place += (step.segment.request // inputs.queries,)
    return request_rows(cache, end, place, ROWS)


@gluon.jit
def _load_mask(inputs: Inputs, step: Step, FORM: constexpr) -> tensor:
    """[warps, tokens, 1], laid out as the scores are."""
    WARPS: constexpr = gl.num_warps()
    LAYOUT: constexpr = product_layout(WARPS)
    ahead = count_along(0, WARPS, LAYOUT) // FORM.kv_heads * FORM.tokens + count_along(1, FORM.tokens, LAYOUT)
    exists = step.is_live & (ahead < step.segment.last - step.token)
    return read_mask(inputs, step.segment.request, step.token + ahead, exists, None)


@gluon.jit
def _load_queries(inputs: Inputs, step: Step, FORM: constexpr) -> tensor:
    ROWS: constexpr = _query_rows(FORM, gl.num_warps())
    LAYOUT: constexpr = ROWS.layout
    tile, warp = gl.where(step.is_live, step.segment.tile, 0), count_along(0, gl.num_warps(), LAYOUT)
    _, first_head, heads = heads_of(tile, inputs.group * FORM.kv_heads, TILE_HEADS)
    head = gl.minimum(count_along(1, FORM.heads, LAYOUT), gl.minimum(heads, inputs.group) - 1)
    head += first_head + warp % FORM.kv_heads * inputs.group
    return request_rows(inputs.q, None, (step.segment.request, head), ROWS)


@gluon.jit
def _uniform_segment(segment: Segment) -> Segment:
    """So that the walk through the steps can use uniform registers."""
    tile, request, place, length, anchor, first, last, row, split = segment
    high, low = uniform((anchor >> 32).to(gl.int32)), uniform(anchor.to(gl.int32))
    anchor = high.to(gl.int64) << 32 | low.to(gl.uint32).to(gl.int64)
    return Segment(
        uniform(tile),
        uniform(request),
        uniform(place),
        uniform(length),
        anchor,
        uniform(first),
        uniform(last),
        row,
        split,
    )


@gluon.jit
def _combine_warps(out: tensor, top: tensor, total: tensor, KV_HEADS: constexpr, UNIT: constexpr) -> Any:
    """From [warps, heads, channels] and twice [warps, 1, heads] to the normalised output and its log-sum-exp."""
    WARPS: constexpr = out.shape[0]
    PARTS: constexpr = WARPS // KV_HEADS
    HEADS: constexpr = out.shape[1] * KV_HEADS
    DIM: constexpr = out.shape[2]
    RUN: constexpr = min(4, HEADS * DIM // (32 * WARPS))
    LANES: constexpr = 32 * WARPS // HEADS  # a thread has one head, and so little to do for its sink and its log
    SUMMING: constexpr = gl.BlockedLayout([1, 1, RUN], [1, 32 // LANES, LANES], [1, WARPS, 1], [2, 1, 0])
    out, top, total = out.reshape([PARTS, HEADS, DIM]), top.reshape([PARTS, HEADS, 1]), total.reshape([PARTS, HEADS, 1])
    outs = gl.allocate_shared_memory(gl.float32, out.shape, gl.SwizzledSharedLayout(4, 2, 4, [2, 1, 0]), out)
    PLAIN: constexpr = gl.SwizzledSharedLayout(1, 1, 1, [2, 1, 0])
    tops = gl.allocate_shared_memory(gl.float32, top.shape, PLAIN, top)
    totals = gl.allocate_shared_memory(gl.float32, total.shape, PLAIN, total)
    top = tops.load(SUMMING)
    shift = finite_shift(gl.max(top, 0, keep_dims=True))
    factors = gl.exp2(top - shift)
    total = gl.sum(totals.load(SUMMING) * factors, 0)
    out = gl.sum(outs.load(SUMMING) * factors, 0)
    # A request without tokens has read slot 0, which may hold anything.
    return gl.where(total == 0.0, 0.0, out * (UNIT / total)), (
        gl.max(top, 0) + gl.log2(total * 2.0**-WEIGHT_SHIFT)
    ) / LOG2E


@gluon.jit(do_not_specialize=["work"])
def attend_lean(
    inputs: Inputs, outputs: Outputs, partials: Partials, work: Work, ends: gl.tuple, FORM: constexpr
) -> None:
    WARPS: constexpr = gl.num_warps()
    STEP: constexpr = WARPS // FORM.kv_heads * FORM.tokens
    PRODUCTS: constexpr = product_layout(WARPS)
    KEYS: constexpr = _cache_rows(FORM, WARPS, True)
    VALUES: constexpr = _cache_rows(FORM, WARPS, False)
    KV_FORMAT: constexpr = FORM.kv_format
    CONVERTS: constexpr = FORM.converts_fp8
    UNIT: constexpr = 256.0 if KV_FORMAT == "e4m3" and not CONVERTS else 1.0  # see `unpack`
    DIM: constexpr = FORM.dim
    HEADS: constexpr = FORM.heads
    TOKENS: constexpr = FORM.tokens
    QUERY_TYPE: constexpr = inputs.q.data.dtype.element_ty
    OPERAND_TYPE: constexpr = QUERY_TYPE if KV_FORMAT == "" else gl.float16

    if FORM.overlaps:
        await_inputs()
    if work.bounds is not None:
        start, stop = read_bounds(work)
        work = Work(start, stop, *work[2:])
        if start == stop:
            return
    if ends[0] is not None:
        last_rows = read_end(inputs.k, ends[0]), read_end(inputs.v, ends[1])
    span, share, segment = begin(inputs.indptr, partials, work)
    schedule, segment = Schedule(inputs.indptr, work, span, share), _uniform_segment(segment)
    group = inputs.group * FORM.kv_heads
    step = _first_step(schedule, segment, group)
    slots = _read_slots(inputs, step, FORM)
    q = _load_queries(inputs, step, FORM)
    following = _next_step(schedule, step, group, STEP)
    next_slots = _read_slots(inputs, following, FORM)
    if ends[0] is not None:
        copy_ends(ends, last_rows)
    k = _load_cache(inputs, inputs.k, ends[0], slots, step, KEYS, FORM)
    v = _load_cache(inputs, inputs.v, ends[1], slots, step, VALUES, FORM)
    if inputs.mask is not None:
        entries = _load_mask(inputs, step, FORM)

    out = gl.zeros([WARPS, DIM, HEADS], gl.float32, PRODUCTS)
    top = gl.full([WARPS, 1, HEADS], float("-inf"), gl.float32, PRODUCTS)
    total = gl.zeros([WARPS, 8, HEADS], gl.float32, PRODUCTS)  # each lane's own tokens
    unscale = gl.full_like(top, UNIT)
    k_factor, heat = read_factor(inputs.k_factor), 1.0
    while step.is_live:
        slots, after = next_slots, _next_step(schedule, following, group, STEP)
        next_slots = _read_slots(inputs, after, FORM)
        if step.is_first:
            heat = heat_of(inputs, step.segment.length) * LOG2E
            if OPERAND_TYPE != QUERY_TYPE:
                q, factors = to_float16(q)
                unscale = gl.convert_layout(factors.permute((0, 2, 1)), PRODUCTS) * UNIT

        products = gl.zeros([WARPS, TOKENS, HEADS], gl.float32, PRODUCTS)
        queries = query_operand(unpack(q, OPERAND_TYPE, ""), FORM.key_run)
        keys = key_operand(unpack(words_of(k, KEYS), OPERAND_TYPE, KV_FORMAT, CONVERTS), FORM.key_run)
        products = mma_v2(keys, queries, products)
        k = _load_cache(inputs, inputs.k, ends[0], slots, following, KEYS, FORM)
        if following.is_first:
            q = _load_queries(inputs, following, FORM)

        ahead = count_along(0, WARPS, PRODUCTS) // FORM.kv_heads * TOKENS + count_along(1, TOKENS, PRODUCTS)
        scores = scores_of(inputs, products * unscale, k_factor, heat, FORM.has_cap)
        if inputs.mask is not None:
            scores = apply_mask(scores, entries, LOG2E)
            entries = _load_mask(inputs, following, FORM)
        scores = gl.where(ahead < step.segment.last - step.token, scores, float("-inf"))
        new_top = gl.maximum(top, gl.max(scores, 1, keep_dims=True))
        shift = finite_shift(new_top)
        decay, weights = gl.exp2(top - shift), gl.exp2(scores - shift + WEIGHT_SHIFT)
        top = new_top
        lane_sums = gl.sum(weights.reshape([WARPS, TOKENS // 8, 8, HEADS]), 1)
        total = total * decay + gl.convert_layout(lane_sums, PRODUCTS, assert_trivial=True)
        values = value_operand(unpack(words_of(v, VALUES), OPERAND_TYPE, KV_FORMAT, CONVERTS), FORM.value_run)
        out = mma_v2(values, weight_operand(weights.to(OPERAND_TYPE)), out * decay)
        v = _load_cache(inputs, inputs.v, ends[1], slots, following, VALUES, FORM)

        sync_warps()  # warps that drifted apart would leave the memory idle while the last of them ended
        if step.segment.last - step.token <= STEP:
            sums = in_channel_order(out, FORM.value_run), top, gl.sum(total, 1, keep_dims=True)
            result, log = _combine_warps(*sums, FORM.kv_heads, UNIT)
            row = gl.arange(0, FORM.kv_heads * HEADS, gl.SliceLayout(1, result.type.layout))[:, None]
            if FORM.kv_heads > 1:
                row = gl.where(row % HEADS < inputs.group, row // HEADS * inputs.group + row % HEADS, group)
            channel = gl.arange(0, DIM, gl.SliceLayout(0, result.type.layout))[None, :]
            store_segment(
                outputs, partials, schedule, step.segment, group, row, channel, result, log, FORM.value_size, write_rows
            )
            out, top, total = gl.zeros_like(out), gl.full_like(top, float("-inf")), gl.zeros_like(total)
        step, following = following, after
