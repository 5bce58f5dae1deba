"""Sparse attention. A program takes one token, a tile of its heads and a share of its keys."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...cache.records import Pages, load_keys, locate
from .softmax import Outputs, Partials, absorb, begin, merge, store_partial, store_results


class Scope(NamedTuple):
    """A cache and the indices into it."""

    cache: Pages
    row_stride: Any  # of 16-bit keys
    indices: Any
    request_stride: Any
    token_stride: Any
    topk: Any
    lengths: Any
    has_lengths: Any


class Heads(NamedTuple):
    count: Any
    sink: Any
    has_sink: Any


@triton.jit
def _kept_length(scope: Scope, request: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(scope.lengths + request, scope.has_lengths != 0, scope.topk), 0), scope.topk)


@triton.jit
def _read_sinks(heads: Heads, head_ids: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(heads.sink + head_ids, live & (heads.has_sink != 0), float("-inf"))


@triton.jit(do_not_specialize=["s_q"])
def attend_split(
    q: Strided,
    s_q: tl.tensor,
    heads: Heads,
    scale: tl.tensor,
    main: Scope,
    extra: Scope,
    rope_cache: Strided | None,
    partials: Partials,
    outputs: Outputs,
    FORMAT: tl.constexpr,
    EXTRA_FORMAT: tl.constexpr,
    IS_PREFILL: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    ALIGNED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    # A token's head tiles are neighbours in the grid, so that they find each other's keys in L2.
    head_tiles = tl.cdiv(heads.count, BLOCK_HEADS)
    row = (tl.program_id(0) // head_tiles).to(tl.int64)
    request, token = row // s_q, row % s_q
    head_ids = tl.program_id(0) % head_tiles * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    live = head_ids < heads.count
    channels, rope_channels = tl.arange(0, 512)[None, :], 512 + tl.arange(0, 64)[None, :]

    queries = address(q, (request, token, head_ids[:, None]))
    query = tl.load(queries + channels, live[:, None], 0.0)
    if FORMAT.head_dim > 512:
        query_rope = tl.load(queries + rope_channels, live[:, None], 0.0)

    first_index = request * main.request_stride + token * main.token_stride
    first_extra_index = request * extra.request_stride + token * extra.token_stride
    length, extra_length = _kept_length(main, request), _kept_length(extra, request)
    main_steps = tl.cdiv(length, BLOCK_KEYS)
    steps = main_steps + tl.cdiv(extra_length, BLOCK_KEYS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(steps, splits)

    state = begin(BLOCK_HEADS)
    # Two formats get a loop each: loads under a branch would not be pipelined.
    MIXES: tl.constexpr = FORMAT.code_bits != EXTRA_FORMAT.code_bits
    for loop in tl.static_range(2 if MIXES else 1):
        start, stop = split * share, tl.minimum(split * share + share, steps)
        if loop == 1:
            start = tl.maximum(start, main_steps)
        elif MIXES:
            stop = tl.minimum(stop, main_steps)
        for step in range(start, stop):
            if IS_PREFILL:
                positions = step * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
                slots = tl.load(main.indices + first_index + positions, positions < length, -1)
                valid = (slots >= 0) & (slots < main.cache.capacity)
                starts = main.cache.data + slots.to(tl.int64)[:, None] * main.cache.block_stride
            else:
                # Otherwise one serves both of decode's caches; a second would double the compile time.
                in_main = loop == 0 if MIXES else step < main_steps
                positions = tl.where(in_main, step, step - main_steps) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
                kept = positions < tl.where(in_main, length, extra_length)
                # Chosen apart: for AMD, Triton 3.6 aborts on a choice between pointers that already have offsets.
                indices = tl.where(in_main, main.indices, extra.indices) + tl.where(
                    in_main, first_index, first_extra_index
                )
                slots = tl.load(indices + positions, kept, -1)
                capacity = tl.where(in_main, main.cache.capacity, extra.cache.capacity)
                valid = (slots >= 0) & (slots < capacity)
                page_size = tl.where(in_main, main.cache.page_size, extra.cache.page_size)
                block_stride = tl.where(in_main, main.cache.block_stride, extra.cache.block_stride)
                cache = Pages(tl.where(in_main, main.cache.data, extra.cache.data), block_stride, page_size, capacity)
                pages, rows = locate(cache, slots, valid)
                starts = (pages + rows * tl.where(in_main, main.row_stride, extra.row_stride))[:, None]
            if FORMAT.is_fp8:
                keys, keys_rope = load_keys(
                    pages, rows, page_size, valid, EXTRA_FORMAT if loop else FORMAT, ALIGNED, NATIVE_FP8
                )
            else:
                keys = tl.load(starts + channels, valid[:, None], 0.0)
                if rope_cache is not None:
                    rope_starts = address(rope_cache, (slots // page_size, slots % page_size))
                    keys_rope = tl.load(rope_starts[:, None] + tl.arange(0, 64)[None, :], valid[:, None], 0.0)
                elif FORMAT.head_dim > 512:
                    keys_rope = tl.load(starts + rope_channels, valid[:, None], 0.0)

            scores = tl.dot(query, tl.trans(keys))
            if FORMAT.head_dim > 512:
                scores = tl.dot(query_rope, tl.trans(keys_rope), scores)
            state = absorb(state, scores, scale, valid[None, :], keys)

    lines = row * heads.count + head_ids
    if splits == 1:
        store_results(outputs, _read_sinks(heads, head_ids, live), lines, live, state)
    else:
        store_partial(partials, lines * splits + split, live, state)


@triton.jit(do_not_specialize=["splits", "line_count"])
def merge_splits(
    partials: Partials,
    splits: tl.tensor,
    line_count: tl.tensor,
    heads: Heads,
    outputs: Outputs,
    BLOCK_LINES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    lines = tl.program_id(0).to(tl.int64) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    live = lines < line_count
    state = merge(partials, lines * splits, splits, live, BLOCK_SPLITS)
    store_results(outputs, _read_sinks(heads, lines % heads.count, live), lines, live, state)
