"""Dense decode. A program takes a tile of one KV head's rows, and one *part* of a request's keys.

Every request has a first part. A fixed number of *spare* parts go to the long requests, in proportion to their
lengths. A request with n > 1 parts holds n - 1 spares, so two partial results for each spare are always enough.
"""

import triton
import triton.language as tl

from .online_softmax import absorb, merge, store_partial, store_results
from .tiles import MIN_KEYS_PER_SPLIT

_MIN_SHARE = tl.constexpr(MIN_KEYS_PER_SPLIT)


@triton.jit
def _read_lengths(lengths: tl.tensor, requests: tl.tensor, batch: tl.tensor, longest: tl.tensor) -> tl.tensor:
    return tl.minimum(tl.maximum(tl.load(lengths + requests, requests < batch, 0), 0), longest)


@triton.jit(do_not_specialize=["lengths", "longest", "batch", "spare"])
def plan_parts(
    lengths: tl.tensor, longest: tl.tensor, batch: tl.tensor, spare: tl.tensor, spares_before: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    """Count the spare parts of all requests before each, and before the end of the batch."""
    keys = tl.zeros((BLOCK,), tl.int64)
    for first in range(0, batch, BLOCK):
        keys += _read_lengths(lengths, first + tl.arange(0, BLOCK), batch, longest)
    share = tl.maximum(tl.cdiv(tl.sum(keys), spare), _MIN_SHARE)
    given = 0
    for first in range(0, batch + 1, BLOCK):
        requests = first + tl.arange(0, BLOCK)
        spares = (tl.maximum(_read_lengths(lengths, requests, batch, longest) - 1, 0) // share).to(tl.int32)
        tl.store(spares_before + requests, given + tl.cumsum(spares, 0) - spares, requests <= batch)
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


@triton.jit(
    do_not_specialize=[
        *("batch", "kv_heads", "rows", "causal_tokens", "pages", "page_size"),
        *("table", "table_stride", "lengths", "longest", "spare", "spares_before"),
    ]
)
def attend_part(
    q: tl.tensor, q_request_stride: tl.tensor, q_head_stride: tl.tensor, q_row_stride: tl.tensor,
    batch: tl.tensor, kv_heads: tl.tensor, rows: tl.tensor, causal_tokens: tl.tensor, scale: tl.tensor,
    cache: tl.tensor, page_stride: tl.tensor, key_stride: tl.tensor, head_stride: tl.tensor,
    pages: tl.tensor, page_size: tl.tensor,
    table: tl.tensor, table_stride: tl.tensor, lengths: tl.tensor, longest: tl.tensor,
    spare: tl.tensor, spares_before: tl.tensor, partial_sums: tl.tensor, partial_stats: tl.tensor,
    out: tl.tensor, lse: tl.tensor,
    HEAD_DIM: tl.constexpr, BLOCK_ROWS: tl.constexpr, BLOCK_KEYS: tl.constexpr,
) -> None:  # fmt: skip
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
    q += request.to(tl.int64) * q_request_stride + kv_head * q_head_stride
    queries = q + row_ids.to(tl.int64)[:, None] * q_row_stride
    query = tl.load(queries + channels, live[:, None], 0.0)
    if HEAD_DIM == 576:
        query_rope = tl.load(queries + rope_channels, live[:, None], 0.0)

    length = _read_lengths(lengths, request, batch, longest)
    row_lengths = length - (causal_tokens - 1 - row_ids // (rows // causal_tokens))
    table += request.to(tl.int64) * table_stride
    steps = tl.cdiv(length, BLOCK_KEYS)
    share = tl.cdiv(steps, parts)
    maximum = tl.full((BLOCK_ROWS,), float("-inf"), tl.float32)
    total = tl.zeros((BLOCK_ROWS,), tl.float32)
    weighted = tl.zeros((BLOCK_ROWS, 512), tl.float32)
    for step in range(part * share, tl.minimum(part * share + share, steps)):
        positions = step * BLOCK_KEYS + tl.arange(0, BLOCK_KEYS)
        page = tl.load(table + positions // page_size, positions < length, -1)
        cached = ((page >= 0) & (page < pages))[:, None]
        offsets = page.to(tl.int64) * page_stride + (positions % page_size).to(tl.int64) * key_stride
        starts = cache + kv_head * head_stride + offsets[:, None]
        keys = tl.load(starts + channels, cached, 0.0)
        scores = tl.dot(query, tl.trans(keys))
        if HEAD_DIM == 576:
            scores = tl.dot(query_rope, tl.trans(tl.load(starts + rope_channels, cached, 0.0)), scores)
        visible = positions[None, :] < row_lengths[:, None]
        weighted, maximum, total = absorb(weighted, maximum, total, scores, scale, visible, keys)

    request_lines, own_lines = kv_heads.to(tl.int64) * rows, kv_head * rows + row_ids
    if parts == 1:
        lines = request * request_lines + own_lines
        store_results(out, None, lse, float("-inf"), lines, live, weighted, maximum, total)
    else:
        partials = 2 * first_spare * request_lines + own_lines * parts + part
        store_partial(partial_sums, partial_stats, partials, live, weighted, maximum, total)


@triton.jit(do_not_specialize=["request_lines"])
def merge_parts(
    spares_before: tl.tensor, partial_sums: tl.tensor, partial_stats: tl.tensor, request_lines: tl.tensor,
    out: tl.tensor, lse: tl.tensor, BLOCK_LINES: tl.constexpr, BLOCK_SPLITS: tl.constexpr,
) -> None:  # fmt: skip
    line_tiles = tl.cdiv(request_lines, BLOCK_LINES)
    request = (tl.program_id(0) // line_tiles).to(tl.int64)
    own_lines = tl.program_id(0) % line_tiles * BLOCK_LINES + tl.arange(0, BLOCK_LINES)
    live = own_lines < request_lines
    first_spare = tl.load(spares_before + request).to(tl.int64)
    parts = (tl.load(spares_before + request + 1) - first_spare + 1).to(tl.int32)
    if parts > 1:
        firsts = 2 * first_spare * request_lines + own_lines * parts
        weighted, maximum, total = merge(partial_sums, partial_stats, firsts, parts, live, BLOCK_SPLITS)
        lines = request * request_lines + own_lines
        store_results(out, None, lse, float("-inf"), lines, live, weighted, maximum, total)
