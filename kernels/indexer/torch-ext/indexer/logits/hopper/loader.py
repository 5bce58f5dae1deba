"""One warp, which copies keys by TMA, and their scales a word at a time since those may lie anywhere."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import address
from ..._runtime.ptx import run
from ..persistent.pages import Pages, page_of
from ..persistent.queries import threads
from ..persistent.schedule import Share, Work, own_keys, queries_of
from ..persistent.team import CHANNELS, KEYS
from .memory import SCALES_BYTES, TILE_BYTES
from .protocol import advanced, arrive_when_copied, claim, first_cursor

# Gluon cannot hand PTX a descriptor, so this names the kernel's first parameter.
_DESCRIPTOR = ".reg .b64 keys; mov.b64 keys, score_share_param_0; cvta.param.u64 keys, keys;"
_FETCH_DESCRIPTOR = constexpr(f"{{ {_DESCRIPTOR} prefetch.tensormap [keys]; }}")


@gluon.constexpr_function
def _box_copy(streams: bool) -> str:
    return f"""{{
        {_DESCRIPTOR}
        .reg .pred p;
        .reg .b64 policy;
        createpolicy.fractional.L2::{"evict_first" if streams else "evict_normal"}.b64 policy;
        elect.sync _|p, -1;
        @p cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint
            [$1], [keys, {{0, $2, $3}}], [$4], policy;
    }}"""


@gluon.jit
def fetch_descriptor() -> None:
    run(_FETCH_DESCRIPTOR, "=r", ())


@gluon.jit
def _of_lane(x: tensor, lane: tensor) -> tensor:
    return run("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", (x, lane))


@gluon.jit
def _place(pages: Pages, found: tensor, box: tensor, key: tensor, FORM: constexpr) -> gl.tuple:
    """A key's page and row. Each lane has `found` the page of one box. TMA reads page -1 as zeros."""
    if FORM.has_table:
        page = _of_lane(found, box)
        return gl.where((page >= 0) & (page < pages.count), page, -1), (key.to(gl.uint32) % FORM.page_size).to(gl.int32)
    else:
        return found * 0, key


@gluon.jit
def load(
    memory: tensor, work: Work, share: Share, pages: Pages, FORM: constexpr, TEAM: constexpr, RING: constexpr
) -> None:
    BOXES: constexpr = KEYS // RING.box
    AT_ONCE: constexpr = 32 // BOXES
    cursor = first_cursor()
    for group in range(share.first_group, share.last_group + 1):
        request = queries_of(work, group, FORM, TEAM)[0]
        first, tiles, end = own_keys(work, share, group, FORM, TEAM)
        upcoming = page_of(pages, request, first + threads() * RING.box, end, FORM)
        for first_tile in range(0, tiles, AT_ONCE):
            found = upcoming
            upcoming = page_of(pages, request, first + (first_tile + AT_ONCE) * KEYS + threads() * RING.box, end, FORM)
            for tile in range(gl.minimum(tiles - first_tile, AT_ONCE)):
                first_key = first + (first_tile + tile) * KEYS
                filled = claim(memory, cursor, RING)
                for box in gl.static_range(BOXES):
                    page, row = _place(pages, found, tile * BOXES + box, first_key + box * RING.box, FORM)
                    target = memory + cursor.stage * TILE_BYTES + box * RING.box * CHANNELS
                    run(_box_copy(RING.streams), "=r,r,r,r,r", (target, row, page, filled))
                for half in gl.static_range(2):
                    key = 32 * half + threads()
                    page, row = _place(pages, found, tile * BOXES + key // RING.box, first_key + key, FORM)
                    size = gl.where((page >= 0) & (first_key + key < end), 4, 0)
                    target = memory + RING.scales_at + cursor.stage * SCALES_BYTES + 4 * key
                    source = address(pages.scales, (page, row))
                    run("cp.async.ca.shared.global [$1], [$2], 4, $3;", "=r,r,l,r", (target, source, size))
                arrive_when_copied(filled)
                cursor = advanced(cursor, RING)
    run("cp.async.wait_all;", "=r", ())
