"""The scorer's running softmax, arranged so that a block seldom needs lanes to talk to each other."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from ..._runtime.ptx import shared_value
from ..persistent.results import HEADROOM, LOG2E, NO_BASE
from .gather import row_of
from .threads import HEADS, SCORES, first_head_of, first_key_of


class Scales(NamedTuple):
    """The softmax applies its scale after taking maxima, which suits only a positive one. These need no register."""

    early: Any
    late: Any
    late_in_base_2: Any
    of_values: Any = ()  # none or one


def scales_of(scale: float) -> Scales:
    return Scales(1.0, scale, scale * LOG2E.value) if scale > 0 else Scales(scale, 1.0, LOG2E.value)


@gluon.jit
def with_descales(scales: Scales, descales: gl.tuple) -> Scales:
    """As `scales_of`, with q's and the cache's, which only the device knows."""
    of_values = gl.load(descales[1])
    scale = scales.early * scales.late * gl.load(descales[0]) * of_values
    late = gl.where(scale > 0, scale, 1.0)
    return Scales(gl.where(scale > 0, 1.0, scale), late, late * LOG2E, (of_values,))


class Softmax(NamedTuple):
    """Each is [heads, the four lanes that share a head]."""

    base: tensor  # weights are 2 ** (score - base), with scores in base 2
    sums: tensor
    top: tensor  # the largest unscaled score


@gluon.jit
def _by_lane(scores: tensor) -> tensor:
    """Reducing axes 3 and 1 of this stays within a thread."""
    return scores.reshape([64, 8, 4, 2])


@gluon.jit
def begin() -> Softmax:
    sums = gl.sum(gl.sum(_by_lane(gl.zeros([64, 64], gl.float32, SCORES)), 3), 1)
    return Softmax(gl.full_like(sums, NO_BASE), sums, gl.full_like(sums, float("-inf")))


@gluon.jit
def mask(scores: tensor, holes: shared_memory_descriptor, thread: tensor) -> tensor:
    grouped = scores.reshape([64, 4, 16])
    KEYS: constexpr = gl.SliceLayout(0, grouped.type.layout)
    words = holes.load(gl.SliceLayout(1, KEYS))[:, None][None, :, :]
    words >>= first_key_of(thread)[:, None].broadcast_to([64, 64]).reshape([64, 4, 16])
    bits = words >> (gl.arange(0, 16, gl.SliceLayout(0, KEYS)) & ~6)[None, :][None, :, :] & 1
    masked = gl.where(bits != 0, float("-inf"), grouped)
    return gl.convert_layout(masked.reshape([64, 64]), SCORES, assert_trivial=True)


def _move_base(base: str, rescale: str, top: str) -> str:
    """A first base leaves the rescale at 1: there is nothing to rescale yet."""
    return (
        f"shfl.sync.bfly.b32 other, {top}, 1, 31, -1; max.f32 best, {top}, other;"
        "shfl.sync.bfly.b32 other, best, 2, 31, -1; max.f32 best, best, other;"
        f"max.f32 best, best, {base}; sub.f32 other, {base}, best; setp.gt.f32 begun, {base}, {NO_BASE.value};"
        f"@begun ex2.approx.ftz.f32 {rescale}, other; mov.f32 {base}, best;"
    )


# For a thread's two heads: bases in and out, rescales out, top scores in. Shuffles queue behind the
# tensor cores' reads, so a warp skips them unless a score has outgrown its base; Gluon cannot branch per warp.
_FOLLOW_SCORES = constexpr(
    "{ .reg .pred grown, begun; .reg .f32 best, other; mov.f32 $2, 1.0; mov.f32 $3, 1.0;"
    "sub.f32 best, $4, $0; sub.f32 other, $5, $1; max.f32 best, best, other;"
    f"setp.gt.f32 grown, best, {HEADROOM.value}; vote.sync.any.pred grown, grown, -1; @!grown bra.uni DONE;"
    f"{_move_base('$0', '$2', '$4')}{_move_base('$1', '$3', '$5')} DONE: }}"
)


@gluon.jit
def advance(state: Softmax, scores: tensor, scale: tensor) -> gl.tuple:
    """The state after a block, the block's weights, and the factor that takes earlier sums to their base."""
    scores = _by_lane(scores)
    top = gl.max(gl.max(scores, 3), 1)
    base, rescale = gl.inline_asm_elementwise(
        _FOLLOW_SCORES, "=f,=f,=&f,=&f,f,f,0,1", [top * scale, state.base], (gl.float32, gl.float32), False, 2
    )
    weights = gl.exp2(scores * scale - base[:, None, :, None])
    sums = state.sums * rescale + gl.sum(gl.sum(weights, 3), 1)
    weights = gl.convert_layout(weights.reshape([64, 64]), SCORES, assert_trivial=True)
    rescale = gl.convert_layout(shared_value(rescale, 1), HEADS, assert_trivial=True)
    return Softmax(base, sums, gl.maximum(state.top, top)), weights, rescale


# Operands come 32 times, or 16 if 16 bits wide, and the third of each belongs to the thread's second
# head: weights from $32, rescales from $48, addresses from $80.
_STORE = constexpr(
    "st.shared.f32 [$82], $48; st.shared.f32 [$82 + 32], $50;"
    + "".join(
        f"stmatrix.sync.aligned.m8n8.x4.shared.b16 [$80 + {2048 * i}], {{${n}, ${n + 1}, ${n + 2}, ${n + 3}}};"
        for i, n in enumerate(range(32, 48, 4))
    )
)
_STORE_CONSTRAINTS = constexpr(",".join(["=r"] * 32 + ["r"] * 16 + ["f"] * 32 + ["r"] * 32))


@gluon.jit
def store(weights: tensor, rescale: tensor, thread: tensor, weights_at: tensor, rescales_at: tensor) -> None:
    """In PTX, since Gluon's stores would read the thread's number again and add barriers."""
    weights_at += row_of(thread) * 32 + ((thread ^ thread << 2) & 16)
    addresses = gl.where(gl.arange(0, 64, HEADS) % 16 < 8, weights_at, rescales_at + 4 * first_head_of(thread))
    operands = (weights, rescale[:, None], addresses[:, None])
    gl.inline_asm_elementwise(_STORE, _STORE_CONSTRAINTS, operands, gl.int32, False, 32)
    fence_async_shared()
