"""The warpgroups that score. All take the same tiles of keys, each for its own queries."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import pinned, uniform
from .products import await_product, start_product, sum_heads
from .protocol import advanced, first_cursor, meet, receive, release, threads, await_turn, pass_turn, first_turn
from .queries import Queries, Rows, heads_address, key_in_tile, load_queries, start_copying_heads
from .schedule import Share, Work, own_keys
from .team import KEYS, SCALES_BYTES, TILE_BYTES


@gluon.jit
def _read_scales(first: tensor, TEAM: constexpr) -> gl.tuple:
    scales = ()
    for key in gl.static_range(2 if TEAM.lanes == 1 else 1):
        scales += (gl.inline_asm_elementwise("ld.shared.f32 $0, [$1];", "=f,r", (first + 32 * key,), gl.float32, False, 1),)
    return scales


@gluon.jit
def _finish(dots: gl.tuple, queries: Queries, SET: constexpr, scales: gl.tuple, first_key: tensor, is_odd: tensor, TEAM: constexpr) -> None:
    sums = sum_heads(dots, queries.weights[SET], is_odd, TEAM.lanes)
    position = first_key - queries.starts[SET]
    for key in gl.static_range(len(sums)):
        gl.store(queries.logits[SET] + position + 8 * key, sums[key] * scales[key], (position + 8 * key).to(gl.uint32) < queries.counts[SET])


@gluon.jit
def score(memory: tensor, work: Work, share: Share, rows: Rows, FORM: constexpr, TEAM: constexpr) -> None:
    thread = threads()
    HALF: constexpr = TEAM.columns // 2
    warpgroup = uniform(thread >> 7) if TEAM.warpgroups > 1 else thread * 0
    own_scales, is_odd = pinned(memory + TEAM.scales_at + 4 * key_in_tile(thread, TEAM)), (thread & 1) == 1
    cursor = first_cursor()
    first_turn(warpgroup, TEAM)
    if TEAM.mode == "registers":
        fragment = pinned(memory + ((thread >> 1 & 48) + (thread & 15)) * 128 + ((thread >> 4 & 1) ^ (thread & 7)) * 16)
    if share.first_group <= share.last_group:
        start_copying_heads(memory, rows, work, share.first_group, FORM, TEAM)
    for group in range(share.first_group, share.last_group + 1):
        queries, heads = load_queries(rows, work, group, FORM, TEAM), ()
        for SET in gl.static_range(constexpr(TEAM.sets)):
            heads += (heads_address(memory, warpgroup, group, SET, TEAM) >> 4,)
        first, tiles, _ = own_keys(work, share, group, FORM, TEAM)
        meet(warpgroup)
        if group < share.last_group:
            start_copying_heads(memory, rows, work, group + 1, FORM, TEAM)
        if TEAM.mode == "skewed":
            late = ((thread * 0).to(gl.float32),) * HALF
            late_scales = _read_scales(own_scales, TEAM)
            late_key = -128
            for first_key in range(first, first + tiles * KEYS, KEYS):
                keys = (memory >> 4) + cursor.stage * (TILE_BYTES >> 4)
                receive(memory, cursor, TEAM)
                nothing = ()
                early = start_product(keys, heads[0], TEAM.columns, nothing)
                _finish(late, queries, 1, late_scales, late_key, is_odd, TEAM)
                receive(memory, cursor, TEAM)
                late_scales, late_key = _read_scales(own_scales + cursor.stage * SCALES_BYTES, TEAM), first_key
                late = start_product(keys, heads[1], TEAM.columns, nothing)
                _finish(await_product(early, 1), queries, 0, late_scales, first_key, is_odd, TEAM)
                receive(memory, cursor, TEAM)
                late = await_product(late, 0)
                release(memory, cursor, TEAM)
                cursor = advanced(cursor, TEAM)
            _finish(late, queries, 1, late_scales, late_key, is_odd, TEAM)
        else:
            for first_key in range(first, first + tiles * KEYS, KEYS):
                keys = (memory >> 4) + cursor.stage * (TILE_BYTES >> 4)
                receive(memory, cursor, TEAM)
                fragments = ()
                if TEAM.mode == "registers":
                    for step in gl.static_range(4):
                        fragments += gl.inline_asm_elementwise("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0,$1,$2,$3}, [$4];", "=r,=r,=r,=r,r", ((fragment + cursor.stage * TILE_BYTES) ^ (32 * step),), (gl.int32,) * 4, False, 1)
                await_turn(warpgroup, TEAM)
                if TEAM.mode == "fused":
                    both = start_product(keys, heads[0], 2 * TEAM.columns, fragments)
                    pass_turn(warpgroup, TEAM)
                    scales = _read_scales(own_scales + cursor.stage * SCALES_BYTES, TEAM)
                    both = await_product(both, 0)
                    release(memory, cursor, TEAM)
                    _finish(both[:HALF], queries, 0, scales, first_key, is_odd, TEAM)
                    _finish(both[HALF:], queries, 1, scales, first_key, is_odd, TEAM)
                else:
                    products = ()
                    for SET in gl.static_range(constexpr(TEAM.sets)):
                        products += (start_product(keys, heads[SET], TEAM.columns, fragments),)
                    pass_turn(warpgroup, TEAM)
                    scales = _read_scales(own_scales + cursor.stage * SCALES_BYTES, TEAM)
                    for SET in gl.static_range(constexpr(TEAM.sets)):
                        if SET > 0:
                            receive(memory, cursor, TEAM)
                        dots = await_product(products[SET], TEAM.sets - 1 - SET)
                        if SET == TEAM.sets - 1:
                            release(memory, cursor, TEAM)
                        _finish(dots, queries, SET, scales, first_key, is_odd, TEAM)
                cursor = advanced(cursor, TEAM)
