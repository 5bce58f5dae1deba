"""Each warp scores its own set of queries, 16 keys at a step. A program's warps find each other's keys in the L1 cache.

Keys are copied a few steps ahead into shared memory. A thread reads back only what it copied, so there is no barrier.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided, address
from ..._runtime.gluon import address_of
from ..._runtime.ptx import pinned, run
from ..persistent.pages import Pages, page_of
from ..persistent.queries import Rows, load_queries, threads
from ..persistent.schedule import Work, find_share, own_keys, queries_of
from ..persistent.sums import read_scales, store_logits
from ..persistent.team import KEYS
from ..widening import PRODUCT_FACTOR
from .products import load_heads, multiply

_STEP = constexpr(16)
_STAGES = constexpr(4)
# A stage has so many planes, each with 16 bytes for each thread: four of keys, and one of scales.
_PLANES = constexpr(5)
_READ_WORDS = constexpr("ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];")
_AWAIT_OLDEST = constexpr(f"cp.async.wait_group {_STAGES.value - 1};")


@gluon.jit
def _plane(own: tensor, first_key: tensor, PLANE: constexpr) -> tensor:
    return own + ((first_key >> 4 & (_STAGES - 1)) * _PLANES + PLANE) * (16 * 32 * gl.num_warps())


@gluon.jit
def _pages_of_step(pages: Pages, request: tensor, first_key: tensor, end: tensor, FORM: constexpr) -> gl.tuple:
    """Of a thread's two keys."""
    key = first_key + (threads() >> 2 & 7)
    return page_of(pages, request, key, end, FORM), page_of(pages, request, key + 8, end, FORM)


@gluon.jit
def _start_copies(
    own: tensor, keys: Strided, pages: Pages, found: gl.tuple, first_key: tensor, FORM: constexpr, TEAM: constexpr
) -> None:
    """A key that is not there is zeros."""
    CACHED: constexpr = "cp.async.ca.shared.global [$1], [$2], 16, $3;"
    STREAMED: constexpr = "cp.async.cg.shared.global.L2::128B [$1], [$2], 16, $3;"
    thread = threads()
    for which in gl.static_range(2):
        page, key = found[which], first_key + (thread >> 2 & 7) + 8 * which
        exists = (page >= 0) & (page < pages.count)
        place = (page, key.to(gl.uint32) % FORM.page_size) if FORM.has_table else (page * 0, key)
        for half in gl.static_range(2):
            source = address(keys, place) + 16 * (thread & 3) + 64 * half
            copy = _plane(own, first_key, 2 * which + half), source, gl.where(exists, 16, 0)
            run(CACHED if TEAM.units > 1 else STREAMED, "=r,r,l,r", copy)
        copy = _plane(own, first_key, 4) + 4 * which, address(pages.scales, place), gl.where(exists, 4, 0)
        run("cp.async.ca.shared.global [$1], [$2], 4, $3;", "=r,r,l,r", copy)
    run("cp.async.commit_group;", "=r", ())


@gluon.jit
def score_by_warps(keys: Strided, pages: Pages, rows: Rows, work: Work, FORM: constexpr, TEAM: constexpr) -> None:
    AHEAD: constexpr = (_STAGES - 1) * _STEP
    PLANE_BYTES: constexpr = 16 * 32 * gl.num_warps()
    buffer = gl.allocate_shared_memory(
        gl.uint8, [_STAGES * _PLANES, PLANE_BYTES], gl.SwizzledSharedLayout(1, 1, 1, [0])
    )
    # Triton 3.6 declares no shared memory unless it uses some itself. Each thread clears only bytes of its own.
    buffer.index(0).store(gl.zeros([PLANE_BYTES], gl.uint8, gl.BlockedLayout([16], [32], [gl.num_warps()], [0])))
    own = pinned(address_of(buffer, 0) + 16 * threads())
    share = find_share(work, FORM, TEAM)
    for group in range(share.first_group, share.last_group + 1):
        request = queries_of(work, group, FORM, TEAM)[0]
        first, tiles, end = own_keys(work, share, group, FORM, TEAM)
        end = gl.minimum(end, first + tiles * KEYS)
        found = _pages_of_step(pages, request, first, end, FORM)
        for first_key in range(first, first + AHEAD, _STEP):
            _start_copies(own, keys, pages, found, first_key, FORM, TEAM)
            found = _pages_of_step(pages, request, first_key + _STEP, end, FORM)
        queries, heads = load_queries(rows, work, group, FORM, TEAM), load_heads(rows, work, group, FORM, TEAM)
        for first_key in range(first, end, _STEP):
            _start_copies(own, keys, pages, found, first_key + AHEAD, FORM, TEAM)
            found = _pages_of_step(pages, request, first_key + AHEAD + _STEP, end, FORM)
            run(_AWAIT_OLDEST, "=r", ())
            words = ()
            for plane in gl.static_range(4):
                source = (_plane(own, first_key, plane),)
                words += gl.inline_asm_elementwise(_READ_WORDS, "=r,=r,=r,=r,r", source, (gl.int32,) * 4, False, 1)
            stored = read_scales(_plane(own, first_key, 4) + (threads() & 1) * (4 if TEAM.lanes > 1 else 0), 4, TEAM)
            scales = ()
            for key in gl.static_range(len(stored)):
                scales += (stored[key] * PRODUCT_FACTOR,)
            store_logits(multiply(words, heads), queries, 0, scales, first_key, TEAM)
        run("cp.async.wait_all;", "=r", ())  # the zeros past the end must not land on the next group's keys
    buffer._keep_alive()  # only PTX uses it
