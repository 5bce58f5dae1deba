"""The loader: one warpgroup that gathers queries and keys into shared memory, and widens FP8 on its way."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from ...._runtime import address
from ...._runtime.gluon import start_load
from ...._runtime.ptx import run
from ...arguments import Inputs
from ...nvidia.operands import unpack
from ...schedule import Schedule, Segment, heads_of, is_live, next_segment
from .protocol import ROLE_WARPS, TOKENS, Stages, await_free, brings_queries, count_blocks, rest_of, signal_filled

# Eight lanes copy 128 bytes of a row. Four load 64 bytes of FP8, as words, which become 128.
_COPIES = constexpr(gl.BlockedLayout([1, 8], [4, 8], [ROLE_WARPS.value, 1], [1, 0]))
_WORDS = constexpr(gl.BlockedLayout([1, 4], [8, 4], [ROLE_WARPS.value, 1], [1, 0]))
_LINES = constexpr(gl.BlockedLayout([1, 1], [16, 2], [ROLE_WARPS.value, 1], [1, 0]))
_PIECE = constexpr(128)  # the channels of FP8 that are widened together


@gluon.jit
def _channels(rows: tensor, START: constexpr, COUNT: constexpr) -> tensor:
    channel = START + gl.arange(0, COUNT, gl.SliceLayout(0, rows.type.layout))[None, :]
    return gl.multiple_of(rows + channel, [16, 16])


@gluon.jit
def _read_slots(inputs: Inputs, segment: Segment, block: tensor, LAYOUT: constexpr) -> tensor:
    """Tokens past the end repeat the last one, so that no load of keys needs a mask."""
    ahead = block * TOKENS + gl.arange(0, TOKENS, gl.SliceLayout(1, LAYOUT))
    token = segment.first + gl.minimum(ahead, segment.last - segment.first - 1)
    return gl.load(inputs.indices + segment.begin + token, segment.last > segment.first, 0).to(gl.int32)


@gluon.jit
def _copy(stages: Stages, item: tensor, rows: tensor, FORM: constexpr) -> None:
    """The bits, even if the stages have another type."""
    rows = rows.to(gl.pointer_type(stages.lead.dtype))
    stage = await_free(stages, item)
    start_load(stages.lead.index(stage), _channels(rows, 0, FORM.lead))
    if FORM.rest > 0:
        start_load(rest_of(stages, stage, FORM), _channels(rows, FORM.lead, FORM.rest))
    async_copy.mbarrier_arrive(stages.ring.filled.index(stage), increment_count=False)


@gluon.jit
def _copy_queries(queries: Stages, requests: tensor, inputs: Inputs, segment: Segment, FORM: constexpr) -> None:
    HEADS: constexpr = FORM.heads
    _, first_head, heads = heads_of(segment.tile, inputs.group, HEADS)
    head = first_head + gl.minimum(gl.arange(0, HEADS, gl.SliceLayout(1, _COPIES)), heads - 1)
    _copy(queries, requests, address(inputs.q, (segment.request, head[:, None])), FORM)


@gluon.jit
def _copy_segment(
    queries: Stages, keys: Stages, requests: tensor, item: tensor, inputs: Inputs, segment: Segment, FORM: constexpr
) -> None:
    kv_head, slots = heads_of(segment.tile, inputs.group, FORM.heads)[0], _read_slots(inputs, segment, 0, _COPIES)
    for block in range(count_blocks(segment)):
        rows = address(inputs.k, (slots[:, None], kv_head))
        slots = _read_slots(inputs, segment, block + 1, _COPIES)
        _copy(keys, item + block, rows, FORM)
        if brings_queries(segment, item) & (block == 0):  # after the keys, whose stage is free sooner
            _copy_queries(queries, requests, inputs, segment, FORM)


@gluon.jit
def _prefetch(rows: tensor, FORM: constexpr) -> None:
    """Into L2, since registers hold only one block of FP8. A thread takes every second line of a row."""
    BYTES: constexpr = (FORM.lead + FORM.rest) * rows.dtype.element_ty.primitive_bitwidth // 8
    start = 128 * gl.arange(0, 2, gl.SliceLayout(0, _LINES))[None, :]
    for offset in gl.static_range(0, BYTES, 256):
        run(
            "prefetch.global.L2 [$1];",
            "=r,l",
            (rows.to(gl.pointer_type(gl.uint8)) + gl.minimum(start + offset, BYTES - 1),),
        )


@gluon.jit
def _prefetch_queries(inputs: Inputs, schedule: Schedule, segment: Segment, FORM: constexpr) -> None:
    """The next request's. Programs tend to end requests together, and then all store results and load queries."""
    request, anchor = segment.request + 1, segment.anchor + segment.length + schedule.work.request_cells
    if (segment.last == segment.length) & (request < schedule.work.stop) & (anchor < schedule.share):
        _, first_head, heads = heads_of(segment.tile, inputs.group, FORM.heads)
        head = first_head + gl.minimum(gl.arange(0, TOKENS, gl.SliceLayout(1, _LINES)), heads - 1)
        _prefetch(address(inputs.q, (request, head[:, None])), FORM)


@gluon.jit
def _load_piece(rows: tensor, START: constexpr, FORM: constexpr) -> tensor:
    COUNT: constexpr = _PIECE if FORM.lead > START else FORM.rest
    return gl.load(_channels(rows.to(gl.pointer_type(gl.int32)), START // 4, COUNT // 4))


@gluon.jit
def _widen_block(keys: Stages, item: tensor, pieces: gl.tuple, next_rows: tensor, FORM: constexpr) -> gl.tuple:
    """Each piece's registers take the next block's as soon as they are free. Returns those."""
    KV_FORMAT: constexpr = FORM.kv_format
    # A warp's loads share a few counters, so a wait for an old one could also wait for the new. Adding a zero that
    # depends on all of the old ones has them land first.
    landed = gl.reduce_or(pieces[0], 1)
    for i in gl.static_range(1, len(pieces)):
        landed |= gl.reduce_or(pieces[i], 1)
    next_rows += (landed & item >> 31)[:, None]
    stage, following = await_free(keys, item), ()
    for i in gl.static_range(len(pieces)):
        values = unpack(pieces[i].reshape([1, TOKENS, pieces[i].shape[1]]), gl.float16, KV_FORMAT)
        if i * _PIECE < FORM.lead:
            keys.lead.index(stage).slice(i * _PIECE, _PIECE, 1).store(values.reshape([TOKENS, _PIECE]))
        else:
            rest_of(keys, stage, FORM).store(values.reshape([TOKENS, values.shape[2]]))
        following += (_load_piece(next_rows, i * _PIECE, FORM),)
    signal_filled(
        keys.ring, stage, 32 * ROLE_WARPS
    )  # the proxy fence is the scorer's: here it would wait for the loads
    return following


@gluon.jit
def _widen_segment(
    queries: Stages,
    keys: Stages,
    requests: tensor,
    item: tensor,
    inputs: Inputs,
    schedule: Schedule,
    segment: Segment,
    FORM: constexpr,
) -> None:
    CHANNELS: constexpr = FORM.lead + FORM.rest
    kv_head = heads_of(segment.tile, inputs.group, FORM.heads)[0]
    slots, later = _read_slots(inputs, segment, 0, _WORDS), _read_slots(inputs, segment, 1, _LINES)
    if brings_queries(segment, item):  # first, since they too may need converting
        _copy_queries(queries, requests, inputs, segment, FORM)
    pieces, rows = (), address(inputs.k, (slots[:, None], kv_head))
    _prefetch(address(inputs.k, (later[:, None], kv_head)), FORM)
    slots, later = _read_slots(inputs, segment, 1, _WORDS), _read_slots(inputs, segment, 2, _LINES)
    for start in gl.static_range(0, CHANNELS, _PIECE):
        pieces += (_load_piece(rows, start, FORM),)
    for block in range(count_blocks(segment)):
        _prefetch(address(inputs.k, (later[:, None], kv_head)), FORM)
        pieces = _widen_block(keys, item + block, pieces, address(inputs.k, (slots[:, None], kv_head)), FORM)
        slots, later = _read_slots(inputs, segment, block + 2, _WORDS), _read_slots(inputs, segment, block + 3, _LINES)
        if block == count_blocks(segment) - 2:
            _prefetch_queries(inputs, schedule, segment, FORM)


@gluon.jit
def load(queries: Stages, keys: Stages, inputs: Inputs, schedule: Schedule, segment: Segment, FORM: constexpr) -> None:
    requests, item = 0, 0
    while is_live(schedule, segment):
        if FORM.kv_format == "":
            _copy_segment(queries, keys, requests, item, inputs, segment, FORM)
        else:
            _widen_segment(queries, keys, requests, item, inputs, schedule, segment, FORM)
        requests += brings_queries(segment, item).to(gl.int32)
        item += count_blocks(segment)
        segment = next_segment(schedule, segment)
    async_copy.commit_group()
    async_copy.wait_group(0)
