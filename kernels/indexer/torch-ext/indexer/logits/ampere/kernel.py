"""Each warp scores its own set of queries. Widening a key costs as much as scoring it, so the warps share that."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr

from ..._runtime import Strided
from ..._runtime.gluon import address_of, sync_warps
from ..._runtime.ptx import pinned, run
from ..persistent.pages import Pages
from ..persistent.queries import Rows, load_queries, threads
from ..persistent.schedule import Work, find_share, own_keys, queries_of
from ..persistent.sums import store_logits
from ..persistent.team import KEYS
from .keys import WARP_KEYS, allocate, count_stages, give, pages_of_round, start_round, take_given, take_own
from .products import load_heads, multiply


@gluon.jit
def score_by_warps(keys: Strided, pages: Pages, rows: Rows, work: Work, FORM: constexpr, TEAM: constexpr) -> None:
    WARPS: constexpr = gl.num_warps()
    ROUND: constexpr = WARP_KEYS * WARPS
    AHEAD: constexpr = count_stages(WARPS) * ROUND
    buffer = allocate()
    own, warp = pinned(address_of(buffer, 0) + 16 * threads()), threads() >> 5
    share = find_share(work, FORM, TEAM)
    for group in range(share.first_group, share.last_group + 1):
        request = queries_of(work, group, FORM, TEAM)[0]
        first, tiles, end = own_keys(work, share, group, FORM, TEAM)
        end = gl.minimum(end, first + tiles * KEYS)
        found = pages_of_round(pages, request, first, end, FORM)
        for first_key in range(first, first + AHEAD, ROUND):
            start_round(own, keys, pages, found, first_key, FORM)
            found = pages_of_round(pages, request, first_key + ROUND, end, FORM)
        queries, heads = load_queries(rows, work, group, FORM, TEAM), load_heads(rows, work, group, FORM, TEAM)
        for first_key in range(first, end, ROUND):
            widened, scales = take_own(own, first_key, TEAM)
            start_round(own, keys, pages, found, first_key + AHEAD, FORM)
            found = pages_of_round(pages, request, first_key + AHEAD + ROUND, end, FORM)
            if WARPS > 1:
                give(own, widened, scales)
            for turn in gl.static_range(WARPS):
                giver = warp ^ turn
                if turn == 1:
                    sync_warps()  # every warp has given
                if turn > 0:
                    widened, scales = take_given(own + 16 * 32 * (giver - warp), TEAM)
                store_logits(multiply(widened, heads), queries, 0, scales, first_key + WARP_KEYS * giver, TEAM)
            if WARPS > 1:
                sync_warps()  # and taken
        run("cp.async.wait_all;", "=r", ())  # the zeros past the end must not land on the next group's keys
    buffer._keep_alive()  # only PTX uses it
