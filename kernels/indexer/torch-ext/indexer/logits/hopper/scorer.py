"""The warpgroups that score. All take the same tiles of keys, each for its own queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import address
from ..._runtime.ptx import opaque, pinned, run, uniform
from ..persistent.queries import Rows, load_queries, own_key, place_and_head, threads, token_at
from ..persistent.schedule import Share, Work, own_keys, queries_of
from ..persistent.sums import read_scales, store_logits
from ..persistent.team import CHANNELS, KEYS
from .memory import SCALES_BYTES, TILE_BYTES
from .products import await_product, start_product
from .protocol import advanced, first_cursor, meet, receive, release


@gluon.jit
def _heads_of(heads: tensor, warpgroup: tensor, group: tensor, SET: constexpr, TEAM: constexpr) -> tensor:
    """Consecutive groups take two buffers in turn."""
    return heads + ((warpgroup * 2 + (group & 1)) * TEAM.sets + SET) * (TEAM.columns * CHANNELS)


@gluon.jit
def _start_copying_heads(
    heads: tensor, rows: Rows, work: Work, group: tensor, FORM: constexpr, TEAM: constexpr
) -> None:
    """Swizzled as TMA would. A head that is not there is zeros."""
    request, first_token = queries_of(work, group, FORM, TEAM)
    thread = opaque(threads())
    column, chunk = thread >> 3 & 15, thread & 7
    place, head = place_and_head(column, TEAM)
    for SET in gl.static_range(constexpr(TEAM.sets)):
        token = token_at(first_token, thread, place, SET, TEAM)
        source = address(rows.q, (request, token, head)) + 16 * chunk
        target = _heads_of(heads, thread >> 7, group, SET, TEAM) + CHANNELS * column + 16 * (chunk ^ column & 7)
        for step in gl.static_range(constexpr(TEAM.columns // 16)):
            size = gl.where((token < work.ranges.tokens) & (head + 4 * step < FORM.heads), 16, 0)
            run(
                "cp.async.cg.shared.global [$1], [$2], 16, $3;",
                "=r,r,l,r",
                (target + step * 16 * CHANNELS, source, size),
            )
            source += 4 * rows.q.strides[2].to(gl.int64)
        weight = (request, gl.minimum(token, work.ranges.tokens - 1), gl.minimum(head, FORM.heads - 1))
        run("prefetch.global.L2 [$1];", "=r,l", (address(rows.weights, weight),))


@gluon.jit
def score(
    memory: tensor, work: Work, share: Share, rows: Rows, FORM: constexpr, TEAM: constexpr, RING: constexpr
) -> None:
    SETS: constexpr = TEAM.sets
    thread = threads()
    warpgroup = uniform(thread >> 7) if TEAM.units > 1 else thread * 0
    own_scales = pinned(memory + RING.scales_at + 4 * own_key(thread, TEAM))
    cursor = first_cursor()
    if share.first_group <= share.last_group:
        _start_copying_heads(memory + RING.heads_at, rows, work, share.first_group, FORM, TEAM)
    for group in range(share.first_group, share.last_group + 1):
        queries, heads = load_queries(rows, work, group, FORM, TEAM), ()
        for SET in gl.static_range(SETS):
            heads += (_heads_of(memory + RING.heads_at, warpgroup, group, SET, TEAM) >> 4,)
        first, tiles, _ = own_keys(work, share, group, FORM, TEAM)
        meet(warpgroup)  # so all four warps have also finished with the other buffer
        if group < share.last_group:
            _start_copying_heads(memory + RING.heads_at, rows, work, group + 1, FORM, TEAM)
        for first_key in range(first, first + tiles * KEYS, KEYS):
            keys = (memory >> 4) + cursor.stage * (TILE_BYTES >> 4)
            receive(memory, cursor, RING)
            products = ()
            for SET in gl.static_range(SETS):
                products += (start_product(keys, heads[SET], TEAM.columns),)
            scales = read_scales(own_scales + cursor.stage * SCALES_BYTES, 8 * 4, 1, TEAM)
            for SET in gl.static_range(SETS):
                if SET > 0:
                    # This passes at once. Its branch keeps ptxas from moving the next wait ahead of the last sums.
                    receive(memory, cursor, RING)
                dots = await_product(products[SET], SETS - 1 - SET)
                if SET == SETS - 1:
                    release(memory, cursor, RING)
                store_logits(dots, queries, SET, scales, first_key, TEAM)
            cursor = advanced(cursor, RING)
