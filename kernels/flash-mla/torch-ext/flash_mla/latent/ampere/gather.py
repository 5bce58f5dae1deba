"""Asynchronous copies of each step's keys into a ring in shared memory. A hole reads as zeros."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..._runtime.gluon import start_load, sync_warps
from ..._runtime.ptx import opaque
from ..persistent.sources import HOLE, Rows, Selection, byte_of, entries_of, key_rows, read_indices, rope_rows
from ..persistent.variant import BY_TABLE
from .layouts import (
    BY_KEY,
    KEYS,
    PIECE,
    PIECES,
    ROPE,
    SWIZZLED_64,
    SWIZZLED_128,
    VECTOR,
    channels_of,
    down_rows,
    words_layout,
)

_WORDS = constexpr(gl.SwizzledSharedLayout(1, 1, 1, [1, 0]))


class Ring(NamedTuple):
    """Step `i` lies in stage `i % STAGES`. Gluon would put barriers between copies into one buffer."""

    parts: gl.tuple  # the pieces of 16-bit keys; or the words of the codes, of the scales and of RoPE
    # Those of the stage's next step. A load into a register would be awaited with the next ldmatrix.
    indices: shared_memory_descriptor
    holes: shared_memory_descriptor  # has one more stage: quantised keys leave theirs before they are scored


@gluon.jit
def new_pieces(STAGES: constexpr, DTYPE: constexpr, HAS_ROPE: constexpr) -> gl.tuple:
    pieces = ()
    for _ in gl.static_range(PIECES):
        pieces += (gl.allocate_shared_memory(DTYPE, [STAGES, 2, KEYS, 64], SWIZZLED_128),)
    if HAS_ROPE:
        pieces += (gl.allocate_shared_memory(DTYPE, [STAGES, 2, KEYS, 32], SWIZZLED_64),)
    return pieces


@gluon.jit
def new_ring(STAGES: constexpr, DTYPE: constexpr, VARIANT: constexpr) -> Ring:
    FORMAT: constexpr = VARIANT.format
    if FORMAT.is_fp8:
        parts = (
            gl.allocate_shared_memory(gl.int32, [STAGES, KEYS, 16 * FORMAT.code_bits], _WORDS),
            gl.allocate_shared_memory(gl.int32, [STAGES, KEYS, 8], _WORDS),
        )
        if FORMAT.rope_bits > 0:
            parts += (gl.allocate_shared_memory(gl.int32, [STAGES, KEYS, 2 * FORMAT.rope_bits], _WORDS),)
    else:
        parts = new_pieces(STAGES, DTYPE, VARIANT.has_rope)
    return Ring(
        parts,
        gl.allocate_shared_memory(gl.int32, [STAGES, KEYS], VECTOR),
        gl.allocate_shared_memory(gl.int32, [STAGES + 1, KEYS], VECTOR),
    )


@gluon.jit
def stage_of(buffers: gl.tuple, step: tensor) -> gl.tuple:
    stages = ()
    for i in gl.static_range(len(buffers)):
        stages += (buffers[i].index((step.to(gl.uint32) % buffers[i].shape[0]).to(gl.int32)),)
    return stages


@gluon.jit
def _in_block(step: tensor) -> gl.tuple:
    """Each thread's row, and the block of 64 keys that it is a row of."""
    return (step & 1) * KEYS + gl.arange(0, KEYS, BY_KEY), step >> 1


@gluon.jit
def is_extra(selection: Selection, step: tensor) -> tensor:
    return step >> 1 >= selection.main_blocks


@gluon.jit
def piece_of(rows: Rows, START: constexpr, HALF: constexpr, DTYPE: constexpr, LAYOUT: constexpr) -> gl.tuple:
    """Pointers to a piece that starts at that byte of each row, and their mask."""
    starts = down_rows(byte_of(rows, START).to(gl.pointer_type(DTYPE)), LAYOUT)
    return gl.multiple_of(starts + channels_of(HALF, LAYOUT), [1, 1, 16]), down_rows(rows.offset != HOLE, LAYOUT)


@gluon.jit
def _copy_words(buffer: shared_memory_descriptor, rows: Rows, start: tensor, BYTES: constexpr) -> None:
    LAYOUT: constexpr = words_layout(buffer.shape[1])
    ROWS: constexpr = gl.SliceLayout(1, LAYOUT)
    words = gl.arange(0, buffer.shape[1], gl.SliceLayout(0, LAYOUT))[None, :]
    starts = gl.convert_layout(byte_of(rows, start), ROWS, assert_trivial=True).to(gl.pointer_type(gl.int32))
    wanted = gl.convert_layout(rows.offset != HOLE, ROWS, assert_trivial=True)[:, None]
    if BYTES < 4 * buffer.shape[1]:
        wanted &= words < BYTES // 4
    start_load(buffer, gl.multiple_of(starts[:, None] + words, [1, 4 * LAYOUT.size_per_thread[1]]), wanted)


@gluon.jit
def _copy_records(parts: gl.tuple, rows: Rows, to_scales: tensor, FORMAT: constexpr) -> None:
    _copy_words(parts[0].slice(0, 16 * FORMAT.code_bits, dim=1), rows, 0, 64 * FORMAT.code_bits)
    if FORMAT.scale_bytes > 0:
        _copy_words(parts[1], rows, to_scales.to(gl.int64) * 8, FORMAT.scale_bytes)
    if FORMAT.rope_bits > 0:
        _copy_words(parts[2], rows, FORMAT.rope_start, 8 * FORMAT.rope_bits)


@gluon.jit
def _fetch(
    ring: Ring, scopes: gl.tuple, selection: Selection, step: tensor, stop: tensor, found: gl.tuple, VARIANT: constexpr
) -> None:
    """Commit one group of copies, which is empty from step `stop` on."""
    FORMAT: constexpr = VARIANT.format
    EXTRA: constexpr = VARIANT.extra_format
    if step < stop:
        rows, to_scales = found
        parts = stage_of(ring.parts, step)
        if not FORMAT.is_fp8:
            for i in gl.static_range(PIECES):
                start_load(parts[i], *piece_of(rows, 256 * i, 64, parts[0].dtype, PIECE))
            if VARIANT.has_rope:
                rope = rope_rows(scopes[0], rows)
                start_load(parts[PIECES], *piece_of(rope, FORMAT.rope_start, 32, parts[0].dtype, ROPE))
        elif VARIANT.mixes and is_extra(selection, step):
            _copy_records(parts, rows, to_scales, EXTRA)
        else:
            _copy_records(parts, rows, to_scales, FORMAT)
        indices, holes = stage_of((ring.indices, ring.holes), step)
        start_load(indices, *entries_of(scopes, selection, *_in_block(step + ring.indices.shape[0]), VARIANT))
        if VARIANT.lookup != BY_TABLE:
            holes.store((rows.offset == HOLE).to(gl.int32))
    async_copy.commit_group()


@gluon.jit
def first_indices(ring: Ring, scopes: gl.tuple, selection: Selection, start: tensor, VARIANT: constexpr) -> gl.tuple:
    STAGES: constexpr = ring.indices.shape[0]
    indices = ()
    for i in gl.static_range(STAGES):
        indices += (read_indices(scopes, selection, *_in_block(start + i), VARIANT),)
    return indices


@gluon.jit
def fill(
    ring: Ring,
    scopes: gl.tuple,
    selection: Selection,
    start: tensor,
    stop: tensor,
    indices: gl.tuple,
    VARIANT: constexpr,
) -> None:
    for i in gl.static_range(len(indices)):
        found = key_rows(scopes, selection, *_in_block(start + i), indices[i], VARIANT)
        _fetch(ring, scopes, selection, start + i, stop, found, VARIANT)


@gluon.jit
def refill(ring: Ring, scopes: gl.tuple, selection: Selection, step: tensor, stop: tensor, VARIANT: constexpr) -> None:
    """The stage of this step, once all warps have read it."""
    step += ring.indices.shape[0]
    row, block = _in_block(step)
    is_kept = entries_of(scopes, selection, row, block, VARIANT)[1]
    index = gl.where(is_kept, stage_of((ring.indices,), step)[0].load(BY_KEY), -1).to(gl.uint32)
    rows, to_scales = key_rows(scopes, selection, row, block, index, VARIANT)
    rows = Rows(rows.source, opaque(rows.offset).to(gl.uint32))  # or they would be found only after the barrier
    sync_warps()
    _fetch(ring, scopes, selection, step, stop, (rows, to_scales), VARIANT)
