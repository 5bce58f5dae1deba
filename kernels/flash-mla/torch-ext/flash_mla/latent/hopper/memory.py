"""The shared memory that `protocol` hands between the roles. With RoPE, it fills an SM to within a few bytes."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor

from ..._runtime.gluon import address_of, with_layout
from ..._runtime.ptx import opaque

SLOTS = constexpr(3)
TAILS = constexpr(2)  # where the query's tails start in `Pipeline.panels`

# A panel is 64 rows of 64 channels. Chunk c, of 16 bytes, of row r lies at 128 * r + 16 * (c ^ r % 8).
PANEL_BYTES = constexpr(64 * 128)
PANELS = constexpr(gl.NVMMASharedLayout(128, 16, rank=2))
# Likewise with 16 channels: 32 * r + 16 * (c ^ r // 4 % 2).
NARROW_PANELS = constexpr(gl.NVMMASharedLayout(32, 16, rank=2))
VECTOR = constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))
FOUR_WORDS = constexpr(gl.BlockedLayout([4], [32], [4], [0]))  # all of a slot's `holes` in each thread


class Pipeline(NamedTuple):
    """In order of falling size, which the addresses below rely on."""

    slots: shared_memory_descriptor  # 512 channels of a query or of a block of keys
    panels: shared_memory_descriptor  # the two buffers of weights, then the query's last 128 channels
    sliver: shared_memory_descriptor  # with RoPE, 16 more of the query's channels that find no registers
    factors: shared_memory_descriptor  # per buffer and head: a block's rescale, or with a query the last normaliser
    holes: shared_memory_descriptor  # per slot, a bit for each invalid key, 16 to a word; or `write_horizon`'s words
    notes: shared_memory_descriptor
    are_extra: gl.tuple  # none, or if the caches' formats differ one: per slot, whether its keys are the extra cache's


@gluon.jit
def allocate(DTYPE: constexpr, VARIANT: constexpr) -> Pipeline:
    panels = gl.allocate_shared_memory(DTYPE, [TAILS + 2, 64, 64], PANELS)
    return Pipeline(
        gl.allocate_shared_memory(DTYPE, [SLOTS, 64, 512], PANELS),
        panels,
        gl.allocate_shared_memory(DTYPE, [1, 64, 16], NARROW_PANELS) if VARIANT.has_rope else panels,
        gl.allocate_shared_memory(gl.float32, [2 + 1, 64], VECTOR),  # the last row holds the barriers
        gl.allocate_shared_memory(gl.int32, [SLOTS, 4], VECTOR),
        gl.allocate_shared_memory(gl.int32, [SLOTS, 1], VECTOR),
        (gl.allocate_shared_memory(gl.int32, [SLOTS, 1], VECTOR),) if VARIANT.mixes else (),
    )


@gluon.jit
def slot_address(pipe: Pipeline, slot: tensor) -> tensor:
    return address_of(pipe.slots, 0) + opaque(slot) * (8 * PANEL_BYTES)


@gluon.jit
def panel_address(pipe: Pipeline, panel: tensor) -> tensor:
    return address_of(pipe.panels, 2 * pipe.slots.numel) + panel * PANEL_BYTES


@gluon.jit
def sliver_address(pipe: Pipeline) -> tensor:
    return address_of(pipe.sliver, 2 * (pipe.slots.numel + pipe.panels.numel))


@gluon.jit
def factors_address(pipe: Pipeline, row: tensor, VARIANT: constexpr) -> tensor:
    SLIVER: constexpr = pipe.sliver.numel if VARIANT.has_rope else 0
    return address_of(pipe.factors, 2 * (pipe.slots.numel + pipe.panels.numel + SLIVER)) + row * (64 * 4)


@gluon.jit
def barriers_address(pipe: Pipeline, VARIANT: constexpr) -> tensor:
    return factors_address(pipe, 2, VARIANT)


@gluon.jit
def weights_in(pipe: Pipeline, buffer: tensor) -> shared_memory_descriptor:
    """In narrow panels, a thread's stores differ by constants and need one address register."""
    return with_layout(pipe.panels.index(buffer), NARROW_PANELS)


@gluon.constexpr_function
def _everywhere(warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1], [32], [warps], [0])


@gluon.jit
def write_word(words: shared_memory_descriptor, slot: tensor, word: tensor) -> None:
    words.index(slot).store(gl.full([1], word, gl.int32, _everywhere(gl.num_warps())))


@gluon.jit
def read_word(words: shared_memory_descriptor, slot: tensor) -> tensor:
    return gl.sum(words.index(slot).load(_everywhere(gl.num_warps())), 0)
