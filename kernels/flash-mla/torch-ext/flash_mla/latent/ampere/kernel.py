"""The persistent kernel that prefill and both decodes share. All warps take each step together."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..._runtime.gluon import sync_warps
from ..persistent.results import LOG2E, Outputs, results_of
from ..persistent.schedule import Schedule, begin_segment, first_place, has_segment, next_place
from ..persistent.sources import Queries, Selection, count_blocks, select
from ..persistent.variant import BY_TABLE
from .gather import Ring, fill, first_indices, is_extra, new_pieces, new_ring, refill, stage_of
from .layouts import KEYS
from .segment import as_operands, finish, load_queries
from .softmax import absorb, begin, new_exchange, score
from .widen import widen


@gluon.jit
def _count_steps(selection: Selection) -> tensor:
    """Up to a query's last key. Its last block may need only one."""
    steps = gl.cdiv(selection.kept[0], KEYS)
    if len(selection.kept) == 2:
        steps = gl.where(selection.kept[1] > 0, 2 * selection.main_blocks + gl.cdiv(selection.kept[1], KEYS), steps)
    return steps


@gluon.jit
def _mask(
    scores: tensor, ring: Ring, scopes: gl.tuple, selection: Selection, step: tensor, VARIANT: constexpr
) -> tensor:
    BY_KEY: constexpr = gl.SliceLayout(0, scores.type.layout)
    if VARIANT.lookup == BY_TABLE:
        row = gl.program_id(0) * 64 + gl.arange(0, scores.shape[0], gl.SliceLayout(1, scores.type.layout))
        horizon = selection.kept[0] - (scopes[0].causal_tokens - 1 - row // scopes[0].group)
        is_seen = gl.arange(0, KEYS, BY_KEY)[None, :] < (horizon - step * KEYS)[:, None]
    else:
        is_seen = stage_of((ring.holes,), step)[0].load(BY_KEY)[None, :] == 0
    return gl.where(is_seen, scores, float("-inf"))


@gluon.jit
def attend_steps(
    queries: Queries,
    scopes: gl.tuple,
    scale: tensor,
    descales: gl.tuple,
    outputs: Outputs,
    schedule: Schedule,
    VARIANT: constexpr,
    TILES: constexpr,
    CONVERTS: constexpr,
) -> None:
    """`scopes` holds one or two `ListedKeys`, or in dense decode one `PagedKeys`."""
    FORMAT: constexpr = VARIANT.format
    EXTRA: constexpr = VARIANT.extra_format
    STAGES: constexpr = TILES.stages
    DTYPE: constexpr = gl.float16 if len(descales) == 2 else queries.data.dtype.element_ty
    scale, of_values = scale * LOG2E, 1.0
    if len(descales) == 2:
        of_values = gl.load(descales[1])
        scale *= gl.load(descales[0]) * of_values
    schedule, place = first_place(schedule, scopes, queries.tokens, VARIANT)
    ring = new_ring(STAGES, DTYPE, VARIANT)

    while has_segment(schedule, place):
        batch, token = place.query // queries.tokens, place.query % queries.tokens
        selection = select(scopes, batch, token, VARIANT)
        blocks = count_blocks(selection.kept)
        last, target = begin_segment(schedule, place, blocks, queries.heads, VARIANT)
        start, stop = 2 * place.first, gl.minimum(2 * last, _count_steps(selection))
        # Both are requested before either is awaited.
        indices = first_indices(ring, scopes, selection, start, VARIANT)
        heads = load_queries(queries, batch, token, TILES.heads, VARIANT.has_rope)
        fill(ring, scopes, selection, start, stop, indices, VARIANT)
        operands = as_operands(heads)
        state = begin(TILES.heads)
        # Allocated only here, they share their memory with the conversions at a segment's ends.
        exchange = new_exchange(TILES.heads, DTYPE)
        if FORMAT.is_fp8:
            widened = stage_of(new_pieces(1, DTYPE, VARIANT.has_rope), start)
        for step in range(start, stop):
            async_copy.wait_group(STAGES - 1)
            sync_warps()
            pieces = stage_of(ring.parts, step)
            if FORMAT.is_fp8:
                if VARIANT.mixes and is_extra(selection, step):
                    widen(pieces, widened, EXTRA, CONVERTS)
                else:
                    widen(pieces, widened, FORMAT, CONVERTS)
                refill(ring, scopes, selection, step, stop, VARIANT)
                pieces = widened
            scores = _mask(score(operands, pieces, exchange) * scale, ring, scopes, selection, step, VARIANT)
            state = absorb(state, scores, pieces, exchange)
            if not FORMAT.is_fp8:
                refill(ring, scopes, selection, step, stop, VARIANT)

        finish(results_of(outputs), target, state, of_values, VARIANT)
        place = next_place(schedule, place, last, blocks, VARIANT)
