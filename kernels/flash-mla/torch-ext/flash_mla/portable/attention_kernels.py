"""Sparse attention by online softmax. A program takes one token, a tile of its heads and a share of its keys.

A "line" is one head of one token, numbered as in the contiguous outputs.
"""

import triton
import triton.language as tl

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
def _finite_shift(maximum: tl.tensor) -> tl.tensor:
    """What to subtract before exponentiating: until a valid key comes, the maximum would give -inf - -inf."""
    return tl.where(maximum == float("-inf"), 0.0, maximum)


@triton.jit
def _store_results(
    out: tl.tensor, max_logits: tl.tensor | None, lse: tl.tensor, sink: tl.tensor, has_sink: tl.tensor,
    lines: tl.tensor, head_ids: tl.tensor, live: tl.tensor,
    weighted: tl.tensor, maximum: tl.tensor, total: tl.tensor,
) -> None:  # fmt: skip
    """Normalise `weighted` [lines, 512], whose weights exp(score - maximum) sum to `total`."""
    keyless = total == 0.0
    total = tl.where(keyless, 1.0, total)
    sinks = tl.load(sink + head_ids, live & (has_sink != 0), float("-inf"))
    factor = 1.0 / (total + tl.exp(sinks - _finite_shift(maximum)))
    values = (weighted * factor[:, None]).to(out.dtype.element_ty)
    tl.store(out + lines[:, None] * 512 + tl.arange(0, 512)[None, :], values, live[:, None])
    tl.store(lse + lines, tl.where(keyless, float("inf"), maximum + tl.log(total)), live)
    if max_logits is not None:
        tl.store(max_logits + lines, maximum, live)


@triton.jit(do_not_specialize=["s_q", *_SCOPE_VARIABLES, *(f"extra_{x}" for x in _SCOPE_VARIABLES), *_RESULT_VARIABLES])
def attend_split(
    q: tl.tensor, q_request_stride: tl.tensor, q_token_stride: tl.tensor, q_head_stride: tl.tensor,
    s_q: tl.tensor, heads: tl.tensor, scale: tl.tensor,
    cache: tl.tensor, block_stride: tl.tensor, page_size: tl.tensor, capacity: tl.tensor,
    indices: tl.tensor, request_stride: tl.tensor, token_stride: tl.tensor,
    topk: tl.tensor, lengths: tl.tensor, has_lengths: tl.tensor,
    extra_cache: tl.tensor, extra_block_stride: tl.tensor, extra_page_size: tl.tensor, extra_capacity: tl.tensor,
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
        if QUANTIZED:
            # One loop serves both caches; a second would double the code and its compile time.
            in_main = step < main_steps
            positions = tl.where(in_main, step, step - main_steps) * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            kept = positions < tl.where(in_main, length, extra_length)
            slots = tl.load(tl.where(in_main, indices, extra_indices) + positions, kept, -1)
            valid = (slots >= 0) & (slots < tl.where(in_main, capacity, extra_capacity))
            page = tl.where(in_main, page_size, extra_page_size)
            stride = tl.where(in_main, block_stride, extra_block_stride)
            pages, rows = locate(tl.where(in_main, cache, extra_cache), stride, page, slots, valid)
            keys, keys_rope = load_keys(pages, rows, page, valid, HEAD_DIM, ALIGNED, NATIVE_FP8)
        else:
            positions = step * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
            slots = tl.load(indices + positions, positions < length, -1)
            valid = (slots >= 0) & (slots < capacity)
            starts = cache + slots.to(tl.int64)[:, None] * block_stride
            keys = tl.load(starts + channels, valid[:, None], 0.0)
            if HEAD_DIM == 576:
                keys_rope = tl.load(starts + rope_channels, valid[:, None], 0.0)

        scores = tl.dot(query, tl.trans(keys))
        if HEAD_DIM == 576:
            scores = tl.dot(query_rope, tl.trans(keys_rope), scores)
        # Masking after scaling keeps a zero or negative scale from reviving an invalid key.
        scores = tl.where(valid[None, :], scores * scale, float("-inf"))
        new_maximum = tl.maximum(maximum, tl.max(scores, axis=1))
        shift = _finite_shift(new_maximum)
        decay = tl.exp(maximum - shift)
        weights = tl.exp(scores - shift[:, None])
        total = total * decay + tl.sum(weights, axis=1)
        weighted = tl.dot(weights.to(keys.dtype), keys, weighted * decay[:, None])
        maximum = new_maximum

    lines = row * heads + head_ids
    if splits == 1:
        _store_results(out, max_logits, lse, sink, has_sink, lines, head_ids, live, weighted, maximum, total)
    else:
        parts = lines * splits + split
        tl.store(partial_sums + parts[:, None] * 512 + channels, weighted, live[:, None])
        tl.store(partial_stats + parts * 2, maximum, live)
        tl.store(partial_stats + parts * 2 + 1, total, live)


@triton.jit(do_not_specialize=["splits", "line_count", *_RESULT_VARIABLES])
def merge_splits(
    partial_sums: tl.tensor, partial_stats: tl.tensor, splits: tl.tensor, line_count: tl.tensor, heads: tl.tensor,
    out: tl.tensor, max_logits: tl.tensor | None, lse: tl.tensor, sink: tl.tensor, has_sink: tl.tensor,
    BLOCK_LINES: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    """Merge each line's partial results, in a fixed order."""
    lines = tl.program_id(0).to(tl.int64) * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    live = lines < line_count
    channels = tl.arange(0, 512)[None, None, :]
    maximum = tl.full((BLOCK_LINES,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_LINES,), tl.float32)
    weighted = tl.zeros((BLOCK_LINES, 512), tl.float32)
    for first in range(0, splits, BLOCK_SPLITS):
        split_ids = first + tl.arange(0, BLOCK_SPLITS)[None, :]
        parts, present = lines[:, None] * splits + split_ids, live[:, None] & (split_ids < splits)
        maxima = tl.load(partial_stats + parts * 2, present, float("-inf"))
        totals = tl.load(partial_stats + parts * 2 + 1, present, 0.0)
        sums = tl.load(partial_sums + parts[:, :, None] * 512 + channels, present[:, :, None], 0.0)
        new_maximum = tl.maximum(maximum, tl.max(maxima, axis=1))
        shift = _finite_shift(new_maximum)
        decay, weights = tl.exp(maximum - shift), tl.exp(maxima - shift[:, None])
        total = total * decay + tl.sum(totals * weights, axis=1)
        weighted = weighted * decay[:, None] + tl.sum(sums * weights[:, :, None], axis=1)
        maximum = new_maximum
    _store_results(out, max_logits, lse, sink, has_sink, lines, lines % heads, live, weighted, maximum, total)
