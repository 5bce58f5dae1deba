"""One warpgroup takes a tile of a KV head's rows through its share of the keys.

It has two stages, and starts their loads itself: a stage's barrier completes when its bytes have come, and the warps
meet before it is filled again. Two programs share a multiprocessor, so one computes while the other waits.
"""

import math
from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ...._runtime import Strided, address
from ...._runtime.gluon import start_bulk_load, sync_warps
from ...._runtime.ptx import opaque
from ...._runtime.ring import Ring, new_barriers, receive
from ...persistent.pieces import piece_length
from ...persistent.schedule import await_round, first_piece_of, own_queries
from .products import RUN, RUNS, add_values, score, widen_channels
from .results import Outputs, final_lse, finite_shift
from .shares import KEYS, Requests, cells_of, find_share, first_piece, length_of, record_followers

# In halfwords.
VALUES, ROPE = constexpr(256), constexpr(32)
_STAGES = constexpr(2)
_LOG2_E = constexpr(math.log2(math.e))


class Queries(NamedTuple):
    halfwords: Strided  # [batch, kv_heads, rows, 288]
    rows: Any
    causal_tokens: Any


class Table(NamedTuple):
    pages: Any
    stride: Any
    blocks_in_a_page: Any


class Scales(NamedTuple):
    softmax: Any
    q: Any
    k: Any


class Stages(NamedTuple):
    filled: Any
    latent: Any
    rope: Any


@gluon.constexpr_function
def swizzled(width: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(min(128, 2 * width), 16, rank)


@gluon.jit
def _page(pages: tensor, table: Table, block: tensor, last: tensor) -> tensor:
    return gl.load(pages + block // table.blocks_in_a_page, block < last, 0)


@gluon.jit
def _start_load(stages: Stages, item: tensor, cache: gl.tuple, page: tensor, row: tensor, kv_head: tensor) -> None:
    """A page outside the cache reads as zeros."""
    stage, column = item & (_STAGES - 1), kv_head * (VALUES + ROPE)
    barrier = stages.filled.index(stage)
    mbarrier.expect(barrier, 2 * KEYS * (VALUES + ROPE))
    start_bulk_load(cache[0], [page, row, column], barrier, stages.latent.index(stage))
    start_bulk_load(cache[1], [page, row, column + VALUES], barrier, stages.rope.index(stage))


@gluon.jit
def _load_queries(queries: Queries, place: gl.tuple, FIRST: constexpr, WIDTH: constexpr, ROWS: constexpr) -> tensor:
    request, kv_head, first_row = place
    LAYOUT: constexpr = gl.BlockedLayout([1, min(8, WIDTH // 8)], [4, 8], [4, 1], [1, 0])
    row = opaque(first_row) + gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None]
    column = FIRST + gl.arange(0, WIDTH, gl.SliceLayout(0, LAYOUT))[None, :]
    return gl.load(address(queries.halfwords, (request, kv_head, row)) + column, row < queries.rows, 0)


@gluon.jit
def _store_widened(halfwords: tensor, widened: shared_memory_descriptor) -> None:
    first, second = widen_channels(halfwords)
    widened.index(0).store(first)
    widened.index(1).store(second)


@gluon.jit
def _store_sums(start: tensor, sums: gl.tuple, factor: tensor, live_rows: tensor) -> None:
    for run in gl.static_range(RUNS):
        values = gl.join(sums[2 * run] * factor[None, :], sums[2 * run + 1] * factor[None, :])
        values = values.permute(1, 0, 2).reshape(factor.shape[0], 2 * RUN)
        row = gl.arange(0, factor.shape[0], gl.SliceLayout(1, values.type.layout))[:, None] + opaque(0)
        channel = 2 * RUN * run + gl.arange(0, 2 * RUN, gl.SliceLayout(0, values.type.layout))[None, :]
        gl.store(start + (row * 512 + channel), values, row < live_rows)


@gluon.jit
def attend_share(
    queries: Queries,
    values: tensor_descriptor,
    rope: tensor_descriptor,
    table: Table,
    requests: Requests,
    scales: Scales,
    outputs: Outputs,
    ROWS: constexpr,
    SPLITS: constexpr,
) -> None:
    PRODUCT: constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, ROWS, 16])
    BY_ROW: constexpr = gl.SliceLayout(0, PRODUCT)
    IN_PIECES: constexpr = len(requests.pieces) == 1
    RECORDS: constexpr = not IN_PIECES or len(requests.pieces[0].round) == 0
    await_round(requests.pieces)
    stages = Stages(
        new_barriers(_STAGES, 1),
        gl.allocate_shared_memory(gl.int16, [_STAGES, 1, KEYS, VALUES], values.layout),
        gl.allocate_shared_memory(gl.int16, [_STAGES, 1, KEYS, ROPE], rope.layout),
    )
    widened = (
        gl.allocate_shared_memory(gl.float16, [2, ROWS, VALUES], swizzled(VALUES, 2)),
        gl.allocate_shared_memory(gl.float16, [2, ROWS, ROPE], swizzled(ROPE, 2)),
    )
    shared_weights = gl.allocate_shared_memory(gl.float16, [ROWS, KEYS], swizzled(KEYS, 2))
    fence_async_shared()  # TMA signals the barriers

    row_tiles = gl.cdiv(queries.rows, ROWS)
    kv_head, first_row = gl.program_id(0) // row_tiles, gl.program_id(0) % row_tiles * ROWS
    row = first_row + gl.arange(0, ROWS, BY_ROW)
    unseen = queries.causal_tokens - 1 - row // (queries.rows // queries.causal_tokens)
    value_scale = gl.load(scales.k)
    scale = scales.softmax * _LOG2_E * gl.load(scales.q) * value_scale
    if SPLITS:
        origin, end = own_queries(requests.pieces, requests.count)
        requests = Requests(end, requests.lengths, requests.longest, requests.merges, requests.pieces)
        share, request, first_cell = find_share(requests, origin)
        if IN_PIECES:
            share, request, first_cell = first_piece(requests, share, request, first_cell)
        elif requests.count > gl.num_programs(1):
            record_followers(requests, 0, 0)  # in case this worker begins no request
    else:
        share, request, first_cell, end = gl.to_tensor(2**30), gl.program_id(1), gl.to_tensor(0), requests.count
    remaining, item = share, 0

    while (remaining > 0) & (request < end):
        length = length_of(requests, request)
        cells = cells_of(length)
        if IN_PIECES:
            step = piece_length(cells - 1, requests.pieces[0].most)
            last_cell = gl.minimum(cells, gl.maximum(first_cell, 1) + step)
            part = first_piece_of(requests.pieces[0], request) + (gl.maximum(first_cell, 1) - 1) // step
        else:
            step, last_cell = share, gl.minimum(cells, first_cell + remaining)
        first, last = gl.maximum(first_cell - 1, 0), last_cell - 1
        pages = table.pages + request.to(gl.int64) * table.stride
        place = (request, kv_head, first_row)
        halfwords = _load_queries(queries, place, 0, VALUES, ROWS), _load_queries(queries, place, VALUES, ROPE, ROWS)
        early_pages = _page(pages, table, first, last), _page(pages, table, first + 1, last)
        sync_warps()  # all have finished with the last request's queries, and the barriers are ready
        for ahead in gl.static_range(_STAGES):
            if first + ahead < last:
                first_key = (first + ahead) % table.blocks_in_a_page * KEYS
                _start_load(stages, item + ahead, (values, rope), early_pages[ahead], first_key, kv_head)
        _store_widened(halfwords[0], widened[0])
        _store_widened(halfwords[1], widened[1])
        fence_async_shared()
        sync_warps()

        maximum = gl.full([ROWS], float("-inf"), gl.float32, BY_ROW)
        totals = gl.zeros([KEYS, ROWS], gl.float32, PRODUCT)
        sums = (totals,) * (2 * RUNS)
        for block in range(first, last):
            next_page = _page(pages, table, block + _STAGES, last)
            stage = receive(Ring(stages.filled, stages.filled), item)
            keys = stages.latent.index(stage).reshape([KEYS, VALUES]), stages.rope.index(stage).reshape([KEYS, ROPE])
            present = length - block * KEYS
            visible = gl.arange(0, KEYS, gl.SliceLayout(1, PRODUCT))[:, None] < (present - unseen)[None, :]
            # Masking after scaling keeps a zero or negative scale from reviving an invalid key.
            scores = gl.where(visible, score(keys, widened, PRODUCT) * scale, float("-inf"))
            higher = gl.maximum(maximum, gl.max(scores, 0))
            decay, weights = gl.exp2(maximum - finite_shift(higher)), gl.exp2(scores - finite_shift(higher)[None, :])
            maximum, totals = higher, totals * decay[None, :] + weights
            shared_weights.permute((1, 0)).store(weights.to(gl.float16))
            fence_async_shared()
            decayed = ()
            for i in gl.static_range(2 * RUNS):
                decayed += (sums[i] * decay[None, :],)
            sync_warps()
            sums = add_values(decayed, keys[0], present, shared_weights)
            sync_warps()
            if block + _STAGES < last:
                first_key = (block + _STAGES) % table.blocks_in_a_page * KEYS
                _start_load(stages, item, (values, rope), next_page, first_key, kv_head)
            item += 1

        total = gl.sum(totals, 0)
        factor, logs = value_scale / gl.where(total == 0.0, 1.0, total), maximum + gl.log2(total)
        first_line, live_rows = kv_head * queries.rows + first_row, queries.rows - first_row
        if (first_cell == 0) & (last_cell == cells):
            line = request.to(gl.int64) * outputs.lines + first_line
            _store_sums(outputs.out + line * 512, sums, factor, live_rows)
            gl.store(outputs.lse + line + gl.arange(0, ROWS, BY_ROW), final_lse(logs), row < queries.rows)
        elif SPLITS:
            line = (part if IN_PIECES else 2 * gl.program_id(1) + (first_cell == 0)).to(
                gl.int64
            ) * outputs.lines + first_line
            _store_sums(outputs.sums + line * 512, sums, factor, live_rows)
            gl.store(outputs.logs + line + gl.arange(0, ROWS, BY_ROW), logs, row < queries.rows)
        if SPLITS:
            if RECORDS and first_cell == 0:
                record_followers(requests, request, gl.cdiv(cells - last_cell, step))
            remaining -= last_cell - first_cell
            if IN_PIECES and last_cell < cells:
                first_cell = last_cell
            else:
                request, first_cell = request + 1, 0
        else:
            request += gl.num_programs(1)
