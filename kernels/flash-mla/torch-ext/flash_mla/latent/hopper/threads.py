"""Which heads and keys each of the scorer's threads has.

All follows from one register, the thread's number, where it is used. Left to themselves, Gluon and ptxas would work out
a dozen addresses ahead of the loops and spill them, and a spill that is read once a segment has left the cache.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import opaque

SCORES = constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
HEADS = constexpr(gl.SliceLayout(1, SCORES.value))

# Shuffled for the same reason as in `ptx.pinned`.
_NUMBER = constexpr(
    "{ .reg .b32 lane, t; mov.u32 lane, %laneid; and.b32 t, $2, 48; mad.lo.u32 t, t, 2, lane;"
    "shfl.sync.idx.b32 $0, t, lane, 31, -1; mov.b32 $1, $0; }"
)


@gluon.jit
def scorer_threads() -> tensor:
    """In place of each of a thread's two heads, its number."""
    return gl.inline_asm_elementwise(_NUMBER, "=&r,=&r,r,r", [gl.arange(0, 64, HEADS)], gl.int32, False, 2)


@gluon.jit
def afresh(thread: tensor, slot: tensor) -> tensor:
    """Add a zero that seems to change with the slot."""
    return thread + (opaque(slot) >> 2)


@gluon.jit
def first_head_of(thread: tensor) -> tensor:
    return thread >> 5 << 4 | thread >> 2 & 7


@gluon.jit
def heads_of(thread: tensor) -> tensor:
    return first_head_of(thread) | gl.arange(0, 64, HEADS) & 8


@gluon.jit
def first_key_of(thread: tensor) -> tensor:
    """Among each 8."""
    return (thread & 3) * 2
