"""A program takes a group of one request's queries, and a part of the keys that any of them has."""

import triton
import triton.language as tl

from ..._runtime import Strided, address
from ..ranges import range_of
from ..scoring import Ranges
from .operands import Keys, factor, load_keys, locate, relu, scaled


@triton.jit
def _own_queries(ranges: Ranges, group: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr) -> tl.tuple:
    """The request, the first token, and each query's range."""
    groups = tl.cdiv(ranges.tokens, TILE.queries)
    request, first_token = group // groups, group % groups * TILE.queries
    token = first_token + tl.arange(0, TILE.queries)
    start, end = range_of(ranges, request, token, token >= 0, FORM)
    return request, first_token, start, end


@triton.jit
def _span(start: tl.tensor, end: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """The first key of the first tile, and the end of the keys."""
    last = tl.max(end)
    return tl.min(tl.where(start < end, start, last)) // TILE.keys * TILE.keys, last


@triton.jit
def _store(rows: tl.tensor, key: tl.tensor, start: tl.tensor, end: tl.tensor, logits: tl.tensor) -> None:
    tl.store(rows[None, :] + key[:, None], logits, (key[:, None] >= start[None, :]) & (key[:, None] < end[None, :]))


@triton.jit
def _load_heads(
    q: Strided, weights: Strided, place: tl.tuple, first_head: tl.tensor, FORM: tl.constexpr, TILE: tl.constexpr
) -> tl.tuple:
    """[channels, queries * heads], their weights, and which are real. The others repeat the last, with no weight."""
    request, first_token, tokens = place
    line = tl.arange(0, TILE.queries * TILE.heads)
    token, head = tl.minimum(first_token + line // TILE.heads, tokens - 1), first_head + line % TILE.heads
    lines = address(q, (request, token, tl.minimum(head, FORM.heads - 1)))
    stored = tl.load(lines[None, :] + tl.arange(0, FORM.channels)[:, None])
    is_real = head < FORM.heads
    return factor(stored, TILE.widening), tl.load(address(weights, (request, token, head)), is_real, 0.0), is_real


@triton.jit
def _sum_heads(tile: tl.tensor, heads: tl.tuple, FORM: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    QUERIES: tl.constexpr = TILE.queries
    terms = relu(tl.dot(tile, heads[0])) * heads[1][None, :]
    if not FORM.is_fp8 and FORM.heads % TILE.heads != 0:  # only 16 bits can give an infinity, which 0 would spoil
        terms = tl.where(heads[2][None, :], terms, 0.0)
    return tl.sum(terms.reshape(terms.shape[0], QUERIES, terms.shape[1] // QUERIES), 2)


@triton.jit
def score_few_queries(
    q: Strided, weights: Strided, keys: Keys, ranges: Ranges, out: Strided, FORM: tl.constexpr, TILE: tl.constexpr
) -> None:
    """It keeps all their heads, and the keys stream past."""
    request, first_token, start, end = _own_queries(ranges, tl.program_id(0), FORM, TILE)
    first, last = _span(start, end, TILE)
    share = tl.maximum(tl.cdiv(tl.cdiv(last - first, TILE.keys), tl.num_programs(1)), TILE.least_share) * TILE.keys
    if tl.program_id(1) < tl.cdiv(last - first, share):
        first += tl.program_id(1) * share
        last = first + tl.minimum(last - first, share)
        rows = address(out, (request, first_token + tl.arange(0, TILE.queries))) - start * FORM.shifts
        own = (request, first_token, ranges.tokens)
        heads = _load_heads(q, weights, own, 0, FORM, TILE)
        for first_key in range(first, last, TILE.keys):
            key = first_key + tl.arange(0, TILE.keys)
            place = locate(keys, request, first_key, last, FORM, TILE)
            tile = load_keys(keys, place, FORM, TILE)
            sums = _sum_heads(tile, heads, FORM, TILE)
            if FORM.heads > TILE.heads:
                for first_head in range(TILE.heads, FORM.heads, TILE.heads):
                    sums += _sum_heads(tile, _load_heads(q, weights, own, first_head, FORM, TILE), FORM, TILE)
            _store(rows, key, start, end, scaled(sums, keys, place, FORM, TILE))


@triton.jit
def score_many_queries(
    q: Strided,
    weights: Strided,
    keys: Keys,
    ranges: Ranges,
    out: Strided,
    parts: tl.tensor,
    FORM: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """It keeps a tile of keys, and the heads stream past, so that no sum crosses threads."""
    request, first_token, start, end = _own_queries(ranges, tl.program_id(0) // parts, FORM, TILE)
    first, last = _span(start, end, TILE)
    token = tl.minimum(first_token + tl.arange(0, TILE.queries), ranges.tokens - 1)
    for tile_number in range(tl.program_id(0) % parts, tl.cdiv(last - first, TILE.keys), parts):
        first_key = first + tile_number * TILE.keys
        key = first_key + tl.arange(0, TILE.keys)
        place = locate(keys, request, first_key, last, FORM, TILE)
        tile = load_keys(keys, place, FORM, TILE)
        head = address(q, (request, token))[None, :] + tl.arange(0, FORM.channels)[:, None]
        weight = address(weights, (request, token))
        sums = tl.zeros((key.shape[0], token.shape[0]), tl.float32)
        for _ in range(FORM.heads):
            sums += relu(tl.dot(tile, factor(tl.load(head), TILE.widening))) * tl.load(weight)[None, :]
            head += q.strides[2]
            weight += weights.strides[2]
        rows = address(out, (request, token)) - start * FORM.shifts
        _store(rows, key, start, end, scaled(sums, keys, place, FORM, TILE))
