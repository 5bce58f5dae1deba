"""The keys' way through shared memory. In a *round*, each warp copies and widens 16, and then all warps score them all.

Memory is in *planes* of 16 bytes for each thread. A stage has four of codes and one of scales, and a thread reads back
only what it copied. After the stages, the exchange has eight planes of widened keys and one of scales.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor

from ..._runtime import Strided, address
from ..._runtime.ptx import run
from ..persistent.pages import Pages, page_of
from ..persistent.queries import threads
from ..persistent.sums import read_scales
from ..widening import PRODUCT_FACTOR
from .products import widen_keys

WARP_KEYS = constexpr(16)
_PLANES = constexpr(5)
_EXCHANGED_PLANES = constexpr(9)


@gluon.constexpr_function
def count_stages(warps: int) -> int:
    """A lone warp's rounds are the shortest."""
    return 4 if warps == 1 else 2


@gluon.constexpr_function
def _await_oldest(warps: int) -> str:
    return f"cp.async.wait_group {count_stages(warps) - 1};"


@gluon.jit
def allocate() -> shared_memory_descriptor:
    WARPS: constexpr = gl.num_warps()
    PLANES: constexpr = count_stages(WARPS) * _PLANES + (_EXCHANGED_PLANES if WARPS > 1 else 0)
    buffer = gl.allocate_shared_memory(gl.uint8, [PLANES, 16 * 32 * WARPS], gl.SwizzledSharedLayout(1, 1, 1, [0]))
    # Triton 3.6 declares no shared memory unless it uses some itself. Each thread clears only bytes of its own.
    buffer.index(0).store(gl.zeros([16 * 32 * WARPS], gl.uint8, gl.BlockedLayout([16], [32], [WARPS], [0])))
    return buffer


@gluon.jit
def _staged(own: tensor, first_key: tensor, PLANE: constexpr) -> tensor:
    WARPS: constexpr = gl.num_warps()
    stage = (first_key.to(gl.uint32) // (WARP_KEYS * WARPS) % count_stages(WARPS)).to(gl.int32)
    return own + (stage * _PLANES + PLANE) * (16 * 32 * WARPS)


@gluon.jit
def _exchanged(own: tensor, PLANE: constexpr) -> tensor:
    return own + (count_stages(gl.num_warps()) * _PLANES + PLANE) * (16 * 32 * gl.num_warps())


@gluon.jit
def _read_words(source: tensor) -> gl.tuple:
    PTX: constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(PTX, "=r,=r,=r,=r,r", (source,), (gl.int32,) * 4, False, 1)


@gluon.jit
def _own_key(first_key: tensor) -> tensor:
    """A thread's other key is the eighth after it."""
    return first_key + WARP_KEYS * (threads() >> 5) + (threads() >> 2 & 7)


@gluon.jit
def pages_of_round(pages: Pages, request: tensor, first_key: tensor, end: tensor, FORM: constexpr) -> gl.tuple:
    """Of a thread's two keys, or of both if they are sure to share one. Those past `end` may then be anything."""
    key = _own_key(first_key)
    if FORM.has_table and FORM.page_size % WARP_KEYS == 0:
        return (page_of(pages, request, key, end, FORM),)
    else:
        return page_of(pages, request, key, end, FORM), page_of(pages, request, key + 8, end, FORM)


@gluon.jit
def start_round(own: tensor, keys: Strided, pages: Pages, found: gl.tuple, first_key: tensor, FORM: constexpr) -> None:
    """A key that is not there is zeros."""
    COPY: constexpr = "cp.async.cg.shared.global.L2::128B [$1], [$2], 16, $3;"
    for which in gl.static_range(2):
        if which < len(found):
            page, key = found[which], _own_key(first_key) + 8 * which
            exists = (page >= 0) & (page < pages.count)
            place = (page, key.to(gl.uint32) % FORM.page_size) if FORM.has_table else (page * 0, key)
            codes, scale = address(keys, place) + 16 * (threads() & 3), address(pages.scales, place)
        else:
            codes, scale = codes + 8 * keys.strides[1], scale + 8 * pages.scales.strides[1]
        for half in gl.static_range(2):
            run(
                COPY,
                "=r,r,l,r",
                (_staged(own, first_key, 2 * which + half), codes + 64 * half, gl.where(exists, 16, 0)),
            )
        copy = _staged(own, first_key, 4) + 4 * which, scale, gl.where(exists, 4, 0)
        run("cp.async.ca.shared.global [$1], [$2], 4, $3;", "=r,r,l,r", copy)
    run("cp.async.commit_group;", "=r", ())


@gluon.jit
def take_own(own: tensor, first_key: tensor, TEAM: constexpr) -> gl.tuple:
    """This warp's keys of the oldest round, widened, and their scales. Its stage is then free."""
    run(_await_oldest(gl.num_warps()), "=r", ())
    words = ()
    for plane in gl.static_range(4):
        words += _read_words(_staged(own, first_key, plane))
    first_scale = _staged(own, first_key, 4) + (threads() & 1) * (4 if TEAM.lanes > 1 else 0)
    return widen_keys(words), read_scales(first_scale, 4, PRODUCT_FACTOR, TEAM)


@gluon.jit
def give(own: tensor, widened: gl.tuple, scales: gl.tuple) -> None:
    for step in gl.static_range(len(widened)):
        run("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", "=r,r,r,r,r,r", (_exchanged(own, step),) + widened[step])
    for key in gl.static_range(len(scales)):
        run("st.shared.f32 [$1], $2;", "=r,r,f", (_exchanged(own, len(widened)) + 4 * key, scales[key]))


@gluon.jit
def take_given(place: tensor, TEAM: constexpr) -> gl.tuple:
    """What the thread gave whose own place this is."""
    widened = ()
    for step in gl.static_range(_EXCHANGED_PLANES - 1):
        widened += (_read_words(_exchanged(place, step)),)
    return widened, read_scales(_exchanged(place, _EXCHANGED_PLANES - 1), 4, 2, TEAM)  # these are halved already
