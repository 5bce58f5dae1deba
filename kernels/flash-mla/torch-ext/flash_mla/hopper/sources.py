"""Where a query's heads and a block's keys lie in global memory."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from .gather import HOLE, Rows, row_of
from .pipeline import BY_ROW, BY_TABLE, PLAIN, V32
from .ptx import opaque


class Queries(NamedTuple):
    """Strides count 16 bytes."""

    data: tensor
    batch_stride: tensor
    token_stride: tensor
    head_stride: tensor
    tokens: tensor
    heads: tensor
    causal_tokens: tensor  # in dense decode the heads form this many runs,
    group: tensor  # each this long


class Scope(NamedTuple):
    """A set of keys and the indices into it. Prefill's keys are pages of one row.

    In dense decode `indices` is the block table, `capacity` counts pages, `topk` is the longest length, and
    `token_stride` steps through the cache's heads, in 16 bytes.
    """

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


class Selection(NamedTuple):
    """A query's indices into the main scope and the extra one, whose blocks follow the main one's."""

    starts: gl.tuple
    kept: gl.tuple
    main_blocks: tensor
    token: tensor


@gluon.jit
def query_rows(queries: Queries, thread: tensor, batch: tensor, token: tensor) -> Rows:
    start = batch.to(gl.int64) * queries.batch_stride + token.to(gl.int64) * queries.token_stride
    head = gl.program_id(0) * 64 + row_of(thread)
    offset = gl.where(head < queries.heads, (head * queries.head_stride).to(gl.uint32), HOLE)
    return Rows(queries.data.to(gl.int64) + start * 16, offset)


@gluon.jit
def kept_keys(scopes: gl.tuple, batch: tensor) -> gl.tuple:
    kept = ()
    for i in gl.static_range(len(scopes)):
        length = gl.load(scopes[i].lengths + batch, mask=scopes[i].has_lengths != 0, other=scopes[i].topk)
        kept += (gl.minimum(gl.maximum(length, 0), scopes[i].topk),)
    return kept


@gluon.jit
def count_blocks(kept: gl.tuple) -> tensor:
    """A query without keys gets one block of holes."""
    blocks = 0
    for i in gl.static_range(len(kept)):
        blocks += gl.cdiv(kept[i], 64)
    return gl.maximum(blocks, 1)


@gluon.jit
def select(scopes: gl.tuple, batch: tensor, token: tensor, VARIANT: constexpr) -> Selection:
    starts = ()
    for i in gl.static_range(len(scopes)):
        start = batch.to(gl.int64) * scopes[i].batch_stride
        if VARIANT.lookup != BY_TABLE:
            start += token.to(gl.int64) * scopes[i].token_stride
        starts += (scopes[i].indices + start,)
    kept = kept_keys(scopes, batch)
    return Selection(starts, kept, gl.cdiv(kept[0], 64), token)


@gluon.jit
def _positions(thread: tensor, block: tensor) -> tensor:
    return (opaque(block) * 64 + row_of(thread)).to(gl.uint32)


@gluon.jit
def read_indices(scopes: gl.tuple, selection: Selection, thread: tensor, block: tensor, VARIANT: constexpr) -> tensor:
    """Each thread's index or page, unsigned, so that negative ones and those past the end all lie beyond any cache."""
    if VARIANT.lookup == BY_TABLE:
        position = _positions(thread, block)
        entry = selection.starts[0] + position // scopes[0].page_size.to(gl.uint32)
        return gl.load(entry, mask=position < selection.kept[0], other=-1).to(gl.uint32)
    else:
        return _read_listed(selection, thread, block)


@gluon.jit
def _read_listed(selection: Selection, thread: tensor, block: tensor) -> tensor:
    first, start, kept = opaque(block) * 64, selection.starts[0], selection.kept[0]
    if len(selection.starts) == 2:
        is_extra = block >= selection.main_blocks
        first -= gl.where(is_extra, selection.main_blocks * 64, 0)
        start, kept = gl.where(is_extra, selection.starts[1], start), gl.where(is_extra, selection.kept[1], kept)
    return gl.load(start + first + row_of(thread), mask=row_of(thread) < kept - first, other=-1).to(gl.uint32)


@gluon.jit
def key_rows(
    scopes: gl.tuple, selection: Selection, thread: tensor, block: tensor, index: tensor, VARIANT: constexpr
) -> gl.tuple:
    """A block's rows, and how far into each its scales lie, in 8 bytes."""
    FORMAT: constexpr = VARIANT.format
    is_extra = block >= selection.main_blocks
    main, extra = scopes[0], scopes[len(scopes) - 1]
    page_stride = gl.where(is_extra, extra.page_stride, main.page_stride).to(gl.uint32)
    page_size = gl.where(is_extra, extra.page_size, main.page_size).to(gl.uint32)
    capacity = gl.where(is_extra, extra.capacity, main.capacity).to(gl.uint32)
    to_scales = gl.full_like(index, 512 // 8)
    row_stride = gl.where(is_extra, extra.row_stride, main.row_stride).to(gl.uint32)
    if VARIANT.lookup == BY_ROW:
        offset = index * page_stride
    elif VARIANT.lookup == BY_TABLE:
        head_offset = (selection.token * main.token_stride).to(gl.uint32)
        offset = index * page_stride + _positions(thread, block) % page_size * row_stride + head_offset
    elif FORMAT == PLAIN:
        offset = index // page_size * page_stride + index % page_size * row_stride
    elif FORMAT == V32:
        offset = index // page_size * page_stride + index % page_size * (656 // 16)
    else:
        # A page's scales follow all its rows.
        row = index % page_size
        offset = index // page_size * page_stride + row * (576 // 16)
        to_scales = (page_size - row) * (576 // 8) + row
    cache = gl.where(is_extra, extra.cache, main.cache).to(gl.int64)
    return Rows(cache, gl.where(index < capacity, offset, HOLE)), to_scales
