"""A tile's stages in shared memory, and the copies that all of its threads start.

The copies are in PTX. Gluon's take no hints for L2, and would add a barrier before the next read of any stage.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.ampere import async_copy

from ..._runtime.ptx import run
from ...quantization.decoder import Source
from ..buffers import address_in
from ..widen import STEP
from .layouts import COLUMNS, copied

_PIECE = constexpr(16)  # in bytes
# Shorter tiles are for so few rows that each weight is read once, and it should then be the first to leave L2.
_LEAST_ROWS_OF_MANY = constexpr(128)


class Stages(NamedTuple):
    x: Any
    codes: Any
    scales: Any


class Pieces(NamedTuple):
    """Those of one buffer that a thread copies, as for the first stage at the start of the depth."""

    sources: Any
    place: Any  # of the first
    offsets: Any  # from there, which are constants
    blocks: Any  # of the depth, before each


class Copies(NamedTuple):
    x: Pieces
    codes: Pieces
    scales: Pieces


@gluon.constexpr_function
def _copy_ptx(size: int, is_read_once: bool, fills: bool) -> str:
    """Where $3 is 0 it fills with zeros, or does nothing. L2 fetches the whole line, for later stages too."""
    copy = f"cp.async.{'cg' if size == 16 else 'ca'}.shared.global{'.L2::cache_hint' * is_read_once}.L2::128B"
    return f"""{{
        .reg .pred skips;
        .reg .b64 policy;
        createpolicy.fractional.L2::evict_first.b64 policy; setp.eq.b32 skips, $3, 0;
        {"" if fills else "@!skips"} {copy} [$1], [$2], {size}{", skips" * fills}{", policy" * is_read_once};
    }}"""


@gluon.jit
def new_stages(DTYPE: constexpr, TILE: constexpr) -> Stages:
    """A quarter of a warp reads every other piece of two rows of x, and half a warp one step of four rows of codes."""
    STEPS: constexpr = TILE.steps
    CODES: constexpr = gl.SwizzledSharedLayout(8, 4 // STEPS, STEPS, [1, 0])
    SPARE: constexpr = 1 if TILE.rows == 32 else 0  # `address_in` tells buffers apart by their sizes
    return Stages(
        gl.allocate_shared_memory(
            DTYPE, [TILE.stages, TILE.rows, STEPS * STEP], gl.SwizzledSharedLayout(8, 1, 2, [1, 0])
        ),
        gl.allocate_shared_memory(gl.int32, [TILE.stages + SPARE, COLUMNS, STEPS * 8], CODES),
        gl.allocate_shared_memory(gl.int32, [TILE.stages, STEPS, COLUMNS], gl.SwizzledSharedLayout(1, 1, 1, [1, 0])),
    )


@gluon.jit
def _grid(ROWS: constexpr, PIECES: constexpr) -> tuple[tensor, tensor]:
    LAYOUT: constexpr = copied(PIECES, gl.num_warps())
    return gl.arange(0, ROWS, gl.SliceLayout(1, LAYOUT))[:, None], gl.arange(0, PIECES, gl.SliceLayout(0, LAYOUT))[
        None, :
    ]


@gluon.jit
def rows_of_tile(TILE: constexpr) -> tensor:
    """[row, 1], from which a caller finds where each row of activations starts."""
    return _grid(TILE.rows, TILE.steps * 8)[0]


@gluon.jit
def _pieces(
    stages: Stages, buffer: shared_memory_descriptor, sources: tensor, row: tensor, element: tensor, blocks: tensor
) -> Pieces:
    SWIZZLE: constexpr = buffer.layout
    BYTES: constexpr = buffer.dtype.primitive_bitwidth // 8
    AT_ONCE: constexpr = 32 * gl.num_warps() // element.shape[1]
    first = row % AT_ONCE
    element ^= first // SWIZZLE.per_phase % SWIZZLE.max_phase * SWIZZLE.vec
    place = address_in(stages, buffer) + (first * buffer.shape[2] + element) * BYTES
    return Pieces(sources, place, row // AT_ONCE * (AT_ONCE * buffer.shape[2] * BYTES), blocks)


@gluon.jit
def copies_of(
    stages: Stages, x: tensor, weights: Source, column: tensor, columns: tensor, depth: tensor, ALIGNMENT: constexpr
) -> Copies:
    """`x` points to the starts of `rows_of_tile`, which are multiples of 16 bytes.

    The weights are words, in rows at multiples of ALIGNMENT bytes. The tile has those from `column`, a multiple of 128.
    """
    STEPS: constexpr = stages.scales.shape[1]
    row, piece = _grid(stages.x.shape[1], STEPS * 8)
    of_x = _pieces(stages, stages.x, x + 8 * piece, row, 8 * piece, piece // 2)

    row, piece = _grid(COLUMNS, STEPS * 32 // ALIGNMENT)
    word, line = piece * (ALIGNMENT // 4), gl.minimum(column + row, columns - 1).to(gl.int64)
    sources = weights.data.data + line * weights.data.strides[0] + word
    of_codes = _pieces(stages, stages.codes, sources, row, word, word // 2)

    # A warp copies one step's scales, and those that have none start beyond any depth.
    step, piece = _grid(max(STEPS, gl.num_warps()), 32)
    sources = weights.scales + ((column // COLUMNS).to(gl.int64) * gl.cdiv(depth, STEP) + step) * COLUMNS + 4 * piece
    of_scales = _pieces(stages, stages.scales, sources, step, 4 * piece, gl.where(step < STEPS, 4 * step, 2**30))
    return Copies(of_x, of_codes, of_scales)


@gluon.jit
def _operands(
    pieces: Pieces, buffer: shared_memory_descriptor, stage: tensor, start: tensor, blocks: tensor
) -> gl.tuple:
    SIZE: constexpr = buffer.shape[1] * buffer.shape[2] * buffer.dtype.primitive_bitwidth // 8
    # This changes no address. If ptxas keeps part of one in a uniform register, a copy with a hint becomes illegal.
    place = gl.inline_asm_elementwise(
        "and.b32 $0, $1, 0x7FFFFFFF;", "=r,r", [pieces.place + stage * SIZE], gl.int32, True, 1
    )
    return place + pieces.offsets, (pieces.sources + start).to(gl.int64), (pieces.blocks < blocks).to(gl.int32)


@gluon.jit
def start_stage(
    stages: Stages, stage: tensor, copies: Copies, step: tensor, blocks: tensor, ALIGNMENT: constexpr
) -> None:
    """From `step`, as one group of copies. Past the first `blocks`, the scales are anything and the rest is zero."""
    ONCE: constexpr = stages.x.shape[1] < _LEAST_ROWS_OF_MANY
    left = blocks - 4 * step
    operands = _operands(copies.codes, stages.codes, stage, step * 8, left)
    run(_copy_ptx(ALIGNMENT, ONCE, True), "=r,r,l,r", operands)
    operands = _operands(copies.scales, stages.scales, stage, step * COLUMNS, left)
    run(_copy_ptx(_PIECE, ONCE, False), "=r,r,l,r", operands)
    run(_copy_ptx(_PIECE, False, True), "=r,r,l,r", _operands(copies.x, stages.x, stage, step * STEP, left))
    async_copy.commit_group()
