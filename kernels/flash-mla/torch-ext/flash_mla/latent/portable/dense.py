"""Dense decode. A program takes a tile of one KV head's rows, and one *part* of a request's keys.

Every request has a first part. A fixed number of *spare* parts go to the long requests, in proportion to their
lengths. A request with n > 1 parts holds n - 1 spares, so two partial results for each spare are always enough.
"""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ...cache.fp8 import widen_e4m3
from .softmax import Outputs, Partials, absorb, begin, merge, store_partial, store_results
from .tiles import MIN_KEYS_PER_SPLIT

_MIN_SHARE = tl.constexpr(MIN_KEYS_PER_SPLIT)


class Rows(NamedTuple):
    """The queries, as [batch, kv_heads, count, d]."""

    q: Strided
    kv_heads: Any
    count: Any
    causal_tokens: Any


class PagedKeys(NamedTuple):
    cache: Strided
    pages: Any
    page_size: Any
    table: Any
    table_stride: Any
    rope_cache: Strided | None


class Requests(NamedTuple):
    count: Any
    lengths: Any
    longest: Any  # what lengths are clamped to
    leftpad: Any  # or None


@triton.jit
def _read_clamped(requests: Requests, counts: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(counts + numbers, numbers < requests.count, 0), 0), requests.longest)


@triton.jit
def _read_lengths(requests: Requests, numbers: tl.tensor) -> tl.tensor:
    """Of the keys that are attended to, and so without the padding."""
    lengths = _read_clamped(requests, requests.lengths, numbers)
    if requests.leftpad is not None:
        lengths = tl.maximum(lengths - _read_clamped(requests, requests.leftpad, numbers), 0)
    return lengths


@triton.jit(do_not_specialize=["spare"])
def plan_parts(requests: Requests, spare: tl.tensor, spares_before: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Count the spare parts of all requests before each, and before the end of the batch."""
    batch = requests.count
    keys = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, batch, BLOCK):
        keys += _read_lengths(requests, first + tl.arange(0, BLOCK))
    share = tl.maximum(tl.cdiv(tl.sum(keys), spare), _MIN_SHARE)
    given = 0
    for first in range(0, batch + 1, BLOCK):
        numbers = first + tl.arange(0, BLOCK)
        spares = (tl.maximum(_read_lengths(requests, numbers) - 1, 0) // share).to(tl.int32)
        tl.store(spares_before + numbers, given + tl.cumsum(spares, 0) - spares, numbers <= batch)
        given += tl.sum(spares)


@triton.jit
def _owner_of(spare_part: tl.tensor, spares_before: tl.tensor, batch: tl.tensor) -> tl.tensor:
    """The request that holds a spare part, or `batch` if none does."""
    low, high = batch * 0, batch
    while low < high:
        middle = (low + high + 1) // 2
        reached = tl.load(spares_before + middle) <= spare_part
        low, high = tl.where(reached, middle, low), tl.where(reached, high, middle - 1)
    return low


@triton.jit
def _load(pointers: tl.tensor, mask: tl.tensor, NATIVE_FP8: tl.constexpr) -> tl.tensor:
    """Bytes are e4m3 codes, which float16 holds exactly."""
    values = tl.load(pointers, mask, 0)
    if values.dtype == tl.uint8:
        values = widen_e4m3(values, NATIVE_FP8).to(tl.float16)
    return values


@triton.jit(do_not_specialize=["spare", "spares_before"])
def attend_part(
    queries: Rows,
    source: PagedKeys,
    requests: Requests,
    scale: tl.tensor,
    descales: tl.tuple,
    spare: tl.tensor,
    spares_before: tl.tensor,
    partials: Partials,
    outputs: Outputs,
    FORMAT: tl.constexpr,
    NATIVE_FP8: tl.constexpr,
    BLOCK_ROWS: tl.constexpr,
    BLOCK_KEYS: tl.constexpr,
) -> None:
    batch, kv_heads, rows, causal_tokens = requests.count, queries.kv_heads, queries.count, queries.causal_tokens
    row_tiles = tl.cdiv(rows, BLOCK_ROWS)
    row_ids = tl.program_id(0) % row_tiles * BLOCK_ROWS + tl.arange(0, BLOCK_ROWS)
    kv_head = (tl.program_id(0) // row_tiles % kv_heads).to(tl.int64)
    item = tl.program_id(0) // row_tiles // kv_heads
    request = item
    if item >= batch:
        request = _owner_of(item - batch, spares_before, batch)
    if request == batch:
        return
    first_spare = tl.load(spares_before + request, spare > 0, 0)
    parts = tl.load(spares_before + request + 1, spare > 0, 0) - first_spare + 1
    part = tl.where(item < batch, 0, item - batch - first_spare + 1)

    live = row_ids < rows
    channels, rope_channels = tl.arange(0, 512)[None, :], 512 + tl.arange(0, 64)[None, :]
    query_starts = address(queries.q, (request, kv_head, row_ids[:, None]))
    query = _load(query_starts + channels, live[:, None], NATIVE_FP8)
    if FORMAT.head_dim > 512:
        query_rope = _load(query_starts + rope_channels, live[:, None], NATIVE_FP8)
    if descales is not None:
        scale *= tl.load(descales[0]) * tl.load(descales[1])

    length = _read_lengths(requests, request)
    if requests.leftpad is not None:
        leftpad = _read_clamped(requests, requests.leftpad, request)
    row_lengths = length - (causal_tokens - 1 - row_ids // (rows // causal_tokens))
    table = source.table + request.to(tl.int64) * source.table_stride
    page_stride, key_stride, head_stride = source.cache.strides
    steps = tl.cdiv(length, BLOCK_KEYS)
    share = tl.cdiv(steps, parts)
    state = begin(BLOCK_ROWS)
    for step in range(part * share, tl.minimum(part * share + share, steps)):
        positions = step * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        tokens = positions
        if requests.leftpad is not None:
            tokens += leftpad
        page = tl.load(table + tokens // source.page_size, positions < length, -1)
        cached = ((page >= 0) & (page < source.pages))[:, None]
        offsets = page.to(tl.int64) * page_stride + (tokens % source.page_size).to(tl.int64) * key_stride
        starts = source.cache.data + kv_head * head_stride + offsets[:, None]
        keys = _load(starts + channels, cached, NATIVE_FP8)
        scores = tl.dot(query, tl.trans(keys))
        if source.rope_cache is not None:
            rope_starts = address(source.rope_cache, (page, tokens % source.page_size, kv_head))
            keys_rope = tl.load(rope_starts[:, None] + tl.arange(0, 64)[None, :], cached, 0.0)
            scores = tl.dot(query_rope, tl.trans(keys_rope), scores)
        elif FORMAT.head_dim > 512:
            scores = tl.dot(query_rope, tl.trans(_load(starts + rope_channels, cached, NATIVE_FP8)), scores)
        visible = positions[None, :] < row_lengths[:, None]
        state = absorb(state, scores, scale, visible, keys)
    if descales is not None:
        state = state[0] * tl.load(descales[1]), state[1], state[2]

    request_lines, own_lines = kv_heads.to(tl.int64) * rows, kv_head * rows + row_ids
    if parts == 1:
        lines = request * request_lines + own_lines
        store_results(outputs, float("-inf"), lines, live, state)
    else:
        store_partial(partials, 2 * first_spare * request_lines + own_lines * parts + part, live, state)


@triton.jit(do_not_specialize=["request_lines"])
def merge_parts(
    spares_before: tl.tensor,
    partials: Partials,
    request_lines: tl.tensor,
    outputs: Outputs,
    BLOCK_LINES: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    line_tiles = tl.cdiv(request_lines, BLOCK_LINES)
    request = (tl.program_id(0) // line_tiles).to(tl.int64)
    own_lines = tl.program_id(0) % line_tiles * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    live = own_lines < request_lines
    first_spare = tl.load(spares_before + request).to(tl.int64)
    parts = (tl.load(spares_before + request + 1) - first_spare + 1).to(tl.int32)
    if parts > 1:
        firsts = 2 * first_spare * request_lines + own_lines * parts
        state = merge(partials, firsts, parts, live, BLOCK_SPLITS)
        lines = request * request_lines + own_lines
        store_results(outputs, float("-inf"), lines, live, state)
