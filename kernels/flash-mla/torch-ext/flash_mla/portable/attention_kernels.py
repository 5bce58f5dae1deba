"""Sparse attention. A program takes one token, a tile of its heads and a share of its keys."""

import triton
import triton.language as tl

from .online_softmax import absorb, merge, store_partial, store_results
from .records import load_keys, locate

# Specialising on these would gain nothing and recompile as batches, lengths and options change.
_SCOPE_VARIABLES = [
    "page_size", "capacity", "indices", "request_stride", "token_stride", "topk", "lengths", "has_lengths",
]  # fmt: skip
_RESULT_VARIABLES = ["heads", "sink", "has_sink"]


@triton.jit
def _kept_length(lengths: tl.tensor, has_lengths: tl.tensor, request: tl.tensor, topk: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(lengths + request, has_lengths != 0, topk), 0), topk)


@triton.jit
def _read_sinks(sink: tl.tensor, has_sink: tl.tensor, head_ids: tl.tensor, live: tl.tensor) -> tl.tensor:
    return tl.load(sink + head_ids, live & (has_sink != 0), float("-inf"))


@triton.jit(do_not_specialize=["s_q", *_SCOPE_VARIABLES, *(f"extra_{x}" for x in _SCOPE_VARIABLES), *_RESULT_VARIABLES])
def attend_split(
    q: tl.tensor, q_request_stride: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    s_q: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    cache: tl.tensor, block_stride: tl.tensor, row_stride: tl.tensor, page_size: tl.tensor, capacity: tl.tensor,
    indices: tl.tensor, request_stride: tl.tensor, token_stride: tl.tensor,
    topk: tl.tensor, lengths: tl.tensor, has_lengths: tl.tensor,
    extra_cache: tl.tensor, extra_block_stride: tl.tensor, extra_row_stride: tl.tensor,
    extra_page_size: tl.tensor, extra_capacity: tl.tensor,
    extra_indices: tl.tensor, extra_request_stride: tl.tensor, extra_token_stride: tl.tensor,
    extra_topk: tl.tensor, extra_lengths: tl.tensor, extra_has_lengths: tl.tensor,
    partial_sums: tl.tensor, partial_stats: tl.tensor,
    out: tl.tensor, max_logits: tl.tensor | None, lse: tl.tensor, sink: tl.tensor, has_sink: tl.tensor,
    HEAD_DIM: tl.constexpr, QUANTIZED: tl.constexpr, NATIVE_FP8: tl.constexpr, ALIGNED: tl.constexpr,
    BLOCK_HEADS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
    # A token's head tiles are neighbours in the grid, so that they find each other's keys in L2.
    head_tiles = tl.cdiv(heads, BLOCK_HEADS)
    row = (tl.program_id(0) // head_tiles).to(tl.int64)
    request, token = row // s_q, row % s_q
    head_ids = tl.program_id(0) % head_tiles * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)
    live = head_ids < heads
    channels, rope_channels = tl.arange(0, 512)[None, :], 512 + tl.arange(0, 64)[None, :]

    queries = q + request * q_request_stride + token * q_token_stride + head_ids.to(tl.int64)[:, None] * q_head_stride
    query = tl.load(queries + channels, live[:, None], 0.0)
    if HEAD_DIM == 576:
        query_rope = tl.load(queries + rope_channels, live[:, None], 0.0)

    indices += request * request_stride + token * token_stride
    extra_indices += request * extra_request_stride + token * extra_token_stride
    length = _kept_length(lengths, has_lengths, request, topk)
    extra_length = _kept_length(extra_lengths, extra_has_lengths, request, extra_topk)
    main_steps = tl.cdiv(length, BLOCK_KEYS)
    steps = main_steps + tl.cdiv(extra_length, BLOCK_KEYS)
    split, splits = tl.program_id(1), tl.num_programs(1)
    share = tl.cdiv(steps, splits)

    maximum = tl.full((BLOCK_HEADS,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_HEADS,), tl.float32)
    weighted = tl.zeros((BLOCK_HEADS, 512), tl.float32)
    for step in range(split * share, tl.minimum(split * share + share, steps)):
        if max_logits is None:
            # One loop serves both of decode's caches; a second would double the code and its compile time.
            in_main = step < main_steps
            positions = tl.where(in_main, step, step - main_steps) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            kept = positions < tl.where(in_main, length, extra_length)
            slots = tl.load(tl.where(in_main, indices, extra_indices) + positions, kept, -1)
            valid = (slots >= 0) & (slots < tl.where(in_main, capacity, extra_capacity))
            page = tl.where(in_main, page_size, extra_page_size)
            stride = tl.where(in_main, block_stride, extra_block_stride)
            pages, rows = locate(tl.where(in_main, cache, extra_cache), stride, page, slots, valid)
            starts = (pages + rows * tl.where(in_main, row_stride, extra_row_stride))[:, None]
        else:
            positions = step * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            slots = tl.load(indices + positions, positions < length, -1)
            valid = (slots >= 0) & (slots < capacity)
            starts = cache + slots.to(tl.int64)[:, None] * block_stride
        if QUANTIZED:
            keys, keys_rope = load_keys(pages, rows, page, valid, HEAD_DIM, ALIGNED, NATIVE_FP8)
        else:
            keys = tl.load(starts + channels, valid[:, None], 0.0)
            if HEAD_DIM == 576:
                keys_rope = tl.load(starts + rope_channels, valid[:, None], 0.0)

        scores = tl.dot(query, tl.trans(keys))
        if HEAD_DIM == 576:
            scores = tl.dot(query_rope, tl.trans(keys_rope), scores)
        weighted, maximum, total = absorb(weighted, maximum, total, scores, scale, valid[None, :], keys)

    lines = row * heads + head_ids
    if splits == 1:
        sinks = _read_sinks(sink, has_sink, head_ids, live)
        store_results(out, max_logits, lse, sinks, lines, live, weighted, maximum, total)
    else:
        store_partial(partial_sums, partial_stats, lines * splits + split, live, weighted, maximum, total)


@triton.jit(do_not_specialize=["splits", "line_count", *_RESULT_VARIABLES])
def merge_splits(
    partial_sums: tl.tensor, partial_stats: tl.tensor, splits: tl.tensor, line_count: tl.tensor, heads: tl.tensor,
    out: tl.tensor, max_logits: tl.tensor | None, lse: tl.tensor, sink: tl.tensor, has_sink: tl.tensor,
    BLOCK_LINES: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    lines = tl.program_id(0).to(tl.int64) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    live = lines < line_count
    weighted, maximum, total = merge(partial_sums, partial_stats, lines * splits, splits, live, BLOCK_SPLITS)
    sinks = _read_sinks(sink, has_sink, lines % heads, live)
    store_results(out, max_logits, lse, sinks, lines, live, weighted, maximum, total)
