"""Both gradients of keys and values so wide that a warp has registers for only one, in one pass.

A program has two *sides* of four warps, which are the first axis of its tiles. One keeps the keys, meets the queries
and sums the keys' gradient. The other keeps the values, meets the output's gradient and sums the values'. Each needs
the other's first product, so they exchange those, where two passes would compute the scores twice.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy, mma_v2

from ..._runtime import Strided
from ..._runtime.gluon import start_load, sync_warps
from ..pieces import PIECE, Rows, are_real, contiguous, starts_of, width_of
from ..places import Place, Tiling, count_heads, hide, locate, next_turn, own_part, queries_at, share_of, turn_at
from ..sequences import LOG2E, queries_seeing
from .products import at, new_statistics, start_statistics

WARPS = 8

_PRODUCT = constexpr(gl.NVMMADistributedLayout([2, 0], [2, 4, 1], [1, 16, 8]))
_LINES = constexpr(gl.BlockedLayout([1, 1, 8], [1, 4, 8], [2, 4, 1], [2, 1, 0]))
_EXCHANGED = constexpr(gl.SwizzledSharedLayout(8, 2, 2, [1, 0]))


@gluon.constexpr_function
def _swizzled(width: int) -> gl.SwizzledSharedLayout:
    return gl.SwizzledSharedLayout(8, 64 // width, width // 8, [2, 1, 0])


@gluon.jit
def _along(AXIS: constexpr, SIZE: constexpr, LAYOUT: constexpr) -> tensor:
    """The numbers of a side's rows, or of its columns."""
    return gl.arange(0, SIZE, gl.SliceLayout(1 - AXIS, gl.SliceLayout(0, LAYOUT)))


@gluon.jit
def _by_side(first: tensor, second: tensor, LAYOUT: constexpr) -> tensor:
    side = gl.arange(0, 2, gl.SliceLayout(1, gl.SliceLayout(2, LAYOUT)))[:, None, None]
    return gl.where(side == 0, first, second)


@gluon.jit
def _new_piece(DTYPE: constexpr, STAGES: constexpr, ROWS: constexpr, WIDTH: constexpr) -> shared_memory_descriptor:
    return gl.allocate_shared_memory(DTYPE, [STAGES, 2, ROWS, WIDTH], _swizzled(WIDTH))


@gluon.jit
def _new_stages(x: Strided, STAGES: constexpr, ROWS: constexpr, CHANNELS: constexpr) -> gl.tuple:
    pieces = ()
    for i in gl.static_range(constexpr(CHANNELS.pieces)):
        pieces += (_new_piece(x.data.dtype.element_ty, STAGES, ROWS, width_of(CHANNELS, i)),)
    return pieces


@gluon.jit
def _piece_of(pair: gl.tuple, rows: Rows, NUMBER: constexpr, CHANNELS: constexpr) -> tuple[tensor, tensor]:
    """Its addresses in both tensors, and which of them are real."""
    starts = _by_side(starts_of(pair[0], rows)[None, :, :], starts_of(pair[1], rows)[None, :, :], _LINES)
    channels = (NUMBER * PIECE + _along(1, width_of(CHANNELS, NUMBER), _LINES))[None, :]
    real = are_real(rows)[:, None] & (channels < CHANNELS.dim)
    return gl.multiple_of(starts + channels[None, :, :], [16, 16, 16]), real[None, :, :]


@gluon.jit
def _start_tile(tile: gl.tuple, pair: gl.tuple, rows: Rows, CHANNELS: constexpr) -> None:
    for i in gl.static_range(len(tile)):
        pointers, real = _piece_of(pair, rows, i, CHANNELS)
        start_load(tile[i], pointers, real)


@gluon.jit
def _load_own(pair: gl.tuple, rows: Rows, CHANNELS: constexpr) -> gl.tuple:
    tile = at(_new_stages(pair[0], 1, rows.offsets.shape[0], CHANNELS), 0)
    _start_tile(tile, pair, rows, CHANNELS)
    async_copy.commit_group()
    async_copy.wait_group(0)
    sync_warps()
    pieces = ()
    for i in gl.static_range(len(tile)):
        pieces += (tile[i].load(gl.DotOperandLayout(0, _PRODUCT, 2)),)
    sync_warps()  # the stages take this memory
    return pieces


@gluon.jit
def _start_queries(
    stages: gl.tuple,
    sources: gl.tuple,
    tiling: Tiling,
    place: Place,
    turn: gl.tuple,
    stage: tensor,
    CHANNELS: constexpr,
) -> None:
    rows = queries_at(tiling, place, turn, _along(0, stages[0][0].shape[2], _LINES))
    _start_tile(at(stages[0], stage), sources, rows, CHANNELS)
    start_statistics(stages[1].index(stage), sources[2], tiling.sequences.total_q, rows)


@gluon.jit
def _first_products(own: gl.tuple, others: gl.tuple, exchange: shared_memory_descriptor) -> tuple[tensor, tensor]:
    """The scores, and the values' products with the output's gradient. Both sides get both."""
    OWN: constexpr = own[0].shape[1]
    STEP: constexpr = exchange.shape[1]
    products = gl.zeros([2, OWN, STEP], gl.float32, _PRODUCT)
    for i in gl.static_range(len(own)):
        products = mma_v2(own[i], others[i].permute((0, 2, 1)).load(gl.DotOperandLayout(1, _PRODUCT, 2)), products)
    exchange.store(products.reshape(exchange.shape))
    sync_warps()
    SIDE: constexpr = gl.SliceLayout(0, _PRODUCT)
    return exchange.slice(0, OWN).load(SIDE), exchange.slice(OWN, OWN).load(SIDE)


@gluon.jit
def _add_weighted(totals: gl.tuple, weights: tensor, others: gl.tuple) -> gl.tuple:
    left, updated = gl.convert_layout(weights.to(others[0].dtype), gl.DotOperandLayout(0, _PRODUCT, 2)), ()
    for i in gl.static_range(len(others)):
        updated += (mma_v2(left, others[i].load(gl.DotOperandLayout(1, _PRODUCT, 2)), totals[i]),)
    return updated


@gluon.jit
def differentiate_keys_in_pairs(
    tiling: Tiling,
    q: Strided,
    k: Strided,
    v: Strided,
    scale: tensor,
    grad: tensor,
    statistics: tensor,
    dk: tensor,
    dv: tensor,
    KEYS: constexpr,
    VALUES: constexpr,
    OWN: constexpr,
    STEP: constexpr,
    STAGES: constexpr,
) -> None:
    """Scores are transposed: a row is a key."""
    gl.static_assert(KEYS.dim == VALUES.dim)
    place = locate(tiling, True)
    sequence, kv_head, first = place
    if first + OWN <= 0:
        return
    lines, group = Rows(kv_head, sequence.k_start, first, _along(0, OWN, _LINES)), tiling.sequences.group
    own = _load_own((k, v), lines, KEYS)
    sources = q, contiguous(grad, count_heads(tiling) * group, KEYS.dim), statistics
    stages = _new_stages(q, STAGES, STEP, KEYS), new_statistics(STAGES, STEP)
    exchange = gl.allocate_shared_memory(gl.float32, [2 * OWN, STEP], _EXCHANGED)
    lap = gl.cdiv(queries_seeing(sequence, first), STEP)
    begin, end = share_of(lap * group)
    turn = turn_at(begin, lap)
    coming = turn
    for i in gl.static_range(STAGES - 1):
        if begin + i < end:
            _start_queries(stages, sources, tiling, place, coming, (begin + i) % STAGES, KEYS)
        async_copy.commit_group()
        coming = next_turn(coming, lap)
    totals = ()
    for i in gl.static_range(len(own)):
        totals += (gl.zeros(own[i].shape, gl.float32, _PRODUCT),)
    for step in range(begin, end):
        async_copy.wait_group(STAGES - 2)
        sync_warps()  # this step has landed, and the last one's stage and exchange have been read
        if step + (STAGES - 1) < end:
            _start_queries(stages, sources, tiling, place, coming, (step + (STAGES - 1)) % STAGES, KEYS)
        async_copy.commit_group()
        tile, both = at(stages[0], step % STAGES), stages[1].index(step % STAGES)
        scores, products = _first_products(own, tile, exchange)
        others = queries_at(tiling, place, turn, _along(1, STEP, _PRODUCT))
        COLUMNS: constexpr = others.offsets.type.layout
        exponents = scores * (scale * LOG2E) - both.slice(0, STEP).load(COLUMNS)[None, :]
        if first + (OWN - 1) > others.first + sequence.reach:
            exponents = hide(exponents, place, others, Rows(kv_head, 0, first, _along(0, OWN, _PRODUCT)), True)
        weights = gl.exp2(exponents)
        slopes = weights * (products - both.slice(STEP, STEP).load(COLUMNS)[None, :])
        totals = _add_weighted(totals, _by_side(slopes[None, :, :], weights[None, :, :], _PRODUCT), tile)
        turn, coming = next_turn(turn, lap), next_turn(coming, lap)
    tokens = tiling.sequences.total_k
    results = own_part(dk, tiling, tokens, KEYS.dim), own_part(dv, tiling, tokens, KEYS.dim)
    for i in gl.static_range(len(totals)):
        pointers, real = _piece_of(results, lines, i, KEYS)
        piece = (totals[i] * _by_side(scale, 1.0, _PRODUCT)).to(dk.dtype.element_ty)
        gl.store(pointers, gl.convert_layout(piece, _LINES), real)
