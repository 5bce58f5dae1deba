"""Where a query's heads and a block's keys lie in global memory. `row` is each thread's among 64."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import opaque
from .variant import BY_ROW, BY_TABLE

HOLE = constexpr(0xFFFFFFFF)


class Rows(NamedTuple):
    source: tensor  # an address
    offset: tensor  # of each thread's row, in 16 bytes, or HOLE for one that is to read as zeros


class Queries(NamedTuple):
    """Strides count 16 bytes."""

    data: tensor
    batch_stride: tensor
    token_stride: tensor
    head_stride: tensor
    tokens: tensor
    heads: tensor


class ListedKeys(NamedTuple):
    """A cache and the indices into it. Prefill's keys are pages of one row."""

    cache: tensor
    page_stride: tensor  # in 16 bytes
    row_stride: tensor  # likewise, of 16-bit keys
    page_size: tensor
    capacity: tensor
    indices: tensor
    batch_stride: tensor
    token_stride: tensor
    topk: tensor
    lengths: tensor
    has_lengths: tensor
    rope_cache: gl.tuple  # none or one, whose strides are an eighth of the cache's


class PagedKeys(NamedTuple):
    """Dense decode's cache, whose strides count 16 bytes, and each request's pages in it."""

    cache: tensor
    page_stride: tensor
    row_stride: tensor
    head_stride: tensor
    page_size: tensor
    pages: tensor
    table: tensor
    table_stride: tensor
    lengths: tensor
    longest: tensor  # what lengths are clamped to
    causal_tokens: tensor  # a query's heads form this many runs,
    group: tensor  # each this long
    leftpad: gl.tuple  # none or one
    rope_cache: gl.tuple  # likewise; its strides are an eighth of the cache's


class Selection(NamedTuple):
    """A query's indices into each scope, or its row of the table. The extra scope's blocks follow the main one's."""

    starts: gl.tuple
    kept: gl.tuple
    main_blocks: tensor
    token: tensor
    skipped: gl.tuple  # the request's left padding, if the call has any


@gluon.jit
def byte_of(rows: Rows, start: tensor) -> tensor:
    return rows.source + rows.offset.to(gl.int64) * 16 + start


@gluon.jit
def _offset(count: tensor, stride: tensor) -> tensor:
    """Neither is negative. ptxas would keep each stride's sign in a register."""
    if stride.dtype == gl.int32:
        stride = stride.to(gl.uint32)
    return count.to(gl.uint32).to(gl.int64) * stride.to(gl.int64)


@gluon.jit
def query_rows(queries: Queries, row: tensor, batch: tensor, token: tensor) -> Rows:
    start = _offset(batch, queries.batch_stride) + _offset(token, queries.token_stride)
    head = gl.program_id(0) * 64 + row
    offset = gl.where(head < queries.heads, (head * queries.head_stride).to(gl.uint32), HOLE)
    return Rows(queries.data.to(gl.int64) + start * 16, offset)


@gluon.jit
def _skipped_keys(scopes: gl.tuple, batch: tensor, VARIANT: constexpr) -> gl.tuple:
    keys, skipped = scopes[0], ()
    if VARIANT.lookup == BY_TABLE and len(keys.leftpad) == 1:
        skipped = (gl.minimum(gl.maximum(gl.load(keys.leftpad[0] + batch), 0), keys.longest),)
    return skipped


@gluon.jit
def kept_keys(scopes: gl.tuple, batch: tensor, VARIANT: constexpr) -> gl.tuple:
    kept = ()
    for i in gl.static_range(len(scopes)):
        if VARIANT.lookup == BY_TABLE:
            length, most = gl.load(scopes[i].lengths + batch), scopes[i].longest
        else:
            most = scopes[i].topk
            length = gl.load(scopes[i].lengths + batch, mask=scopes[i].has_lengths != 0, other=most)
        kept += (gl.minimum(gl.maximum(length, 0), most),)
    skipped = _skipped_keys(scopes, batch, VARIANT)
    if len(skipped) == 1:
        kept = (gl.maximum(kept[0] - skipped[0], 0),)
    return kept


@gluon.jit
def count_blocks(kept: gl.tuple) -> tensor:
    """A query without keys gets one block of holes."""
    blocks = 0
    for i in gl.static_range(len(kept)):
        blocks += (kept[i] + 63) >> 6
    return gl.maximum(blocks, 1)


@gluon.jit
def select(scopes: gl.tuple, batch: tensor, token: tensor, VARIANT: constexpr) -> Selection:
    starts = ()
    for i in gl.static_range(len(scopes)):
        if VARIANT.lookup == BY_TABLE:
            starts += (scopes[i].table + _offset(batch, scopes[i].table_stride),)
        else:
            start = _offset(batch, scopes[i].batch_stride) + _offset(token, scopes[i].token_stride)
            starts += (scopes[i].indices + start,)
    kept = kept_keys(scopes, batch, VARIANT)
    return Selection(starts, kept, (kept[0] + 63) >> 6, token, _skipped_keys(scopes, batch, VARIANT))


@gluon.jit
def _positions(row: tensor, block: tensor) -> tensor:
    return (opaque(block) * 64 + row).to(gl.uint32)


@gluon.jit
def _past_padding(selection: Selection, position: tensor) -> tensor:
    if len(selection.skipped) == 1:
        position += selection.skipped[0].to(gl.uint32)
    return position


@gluon.jit
def read_indices(scopes: gl.tuple, selection: Selection, row: tensor, block: tensor, VARIANT: constexpr) -> tensor:
    """Each thread's index or page, unsigned, so that negative ones and those past the end all lie beyond any cache."""
    entry, is_kept = entries_of(scopes, selection, row, block, VARIANT)
    return gl.load(entry, mask=is_kept, other=-1).to(gl.uint32)


@gluon.jit
def entries_of(scopes: gl.tuple, selection: Selection, row: tensor, block: tensor, VARIANT: constexpr) -> gl.tuple:
    """Pointers into the indices or the table, and their mask."""
    if VARIANT.lookup == BY_TABLE:
        position = _positions(row, block)
        entry = selection.starts[0] + _past_padding(selection, position) // scopes[0].page_size.to(gl.uint32)
        return entry, position < selection.kept[0]
    else:
        return _listed_entries(selection, row, block)


@gluon.jit
def _listed_entries(selection: Selection, row: tensor, block: tensor) -> gl.tuple:
    first, start, kept = opaque(block) * 64, selection.starts[0], selection.kept[0]
    if len(selection.starts) == 2:
        is_extra = block >= selection.main_blocks
        first -= gl.where(is_extra, selection.main_blocks * 64, 0)
        start, kept = gl.where(is_extra, selection.starts[1], start), gl.where(is_extra, selection.kept[1], kept)
    return start + (first + row).to(gl.uint32), row < kept - first


@gluon.jit
def key_rows(
    scopes: gl.tuple, selection: Selection, row: tensor, block: tensor, index: tensor, VARIANT: constexpr
) -> gl.tuple:
    """A block's rows, and how far into each its scales lie, in 8 bytes."""
    if VARIANT.lookup == BY_TABLE:
        return _paged_rows(scopes[0], selection, row, block, index), gl.zeros_like(index)
    elif len(scopes) == 1:
        return _listed_rows(scopes[0], index, VARIANT, False)
    else:
        # A branch: values chosen between the scopes would be kept in registers, where these are constants.
        if opaque(block) >= selection.main_blocks:
            rows, to_scales = _listed_rows(scopes[1], index, VARIANT, True)
            rows = Rows(rows.source, opaque(rows.offset).to(gl.uint32))
        else:
            rows, to_scales = _listed_rows(scopes[0], index, VARIANT, False)
        return rows, to_scales


@gluon.jit
def rope_rows(keys: PagedKeys | ListedKeys, rows: Rows) -> Rows:
    """The rows that hold these keys' RoPE channels."""
    if len(keys.rope_cache) == 1:
        rows = Rows(keys.rope_cache[0].to(gl.int64), gl.where(rows.offset == HOLE, rows.offset, rows.offset >> 3))
    return rows


@gluon.jit
def _paged_rows(keys: PagedKeys, selection: Selection, row: tensor, block: tensor, page: tensor) -> Rows:
    head_offset = (selection.token * keys.head_stride).to(gl.uint32)  # dense decode's "tokens" are KV heads
    page_offset = page * keys.page_stride.to(gl.uint32)
    in_page = _past_padding(selection, _positions(row, block)) % keys.page_size.to(gl.uint32)
    offset = page_offset + in_page * keys.row_stride.to(gl.uint32) + head_offset
    return Rows(keys.cache.to(gl.int64), gl.where(page < keys.pages.to(gl.uint32), offset, HOLE))


@gluon.jit
def _listed_rows(keys: ListedKeys, index: tensor, VARIANT: constexpr, IS_EXTRA: constexpr) -> gl.tuple:
    FORMAT: constexpr = VARIANT.extra_format if IS_EXTRA else VARIANT.format
    page_stride, page_size = keys.page_stride.to(gl.uint32), keys.page_size.to(gl.uint32)
    to_scales = gl.full_like(index, FORMAT.scales_start // 8)
    if VARIANT.lookup == BY_ROW:
        offset = index * page_stride
    else:
        row = index % page_size
        row_stride = FORMAT.record_bytes // 16 if FORMAT.is_fp8 else keys.row_stride.to(gl.uint32)
        offset = index // page_size * page_stride + row * row_stride
        if FORMAT.scales_apart:
            to_scales = (page_size - row) * (FORMAT.record_bytes // 8) + row * (FORMAT.scale_bytes // 8)
    return Rows(keys.cache.to(gl.int64), gl.where(index < keys.capacity.to(gl.uint32), offset, HOLE)), to_scales
