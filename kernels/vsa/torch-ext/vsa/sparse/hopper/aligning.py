"""Copies of tensors that TMA cannot read, or reads slowly."""

import triton
import triton.language as tl

from ..._runtime import Operand, Options, Plan, cdiv, is_aligned, next_power_of_2
from ...rows import Rows
from ..plans import TILE, Extent
from ..slabs import extent_of
from ..tiles import load_tile, locate, store_tile

_READS_THAT_REPAY_A_COPY = 32
_ROWS = tl.constexpr(16)


def aligned(plan: Plan, x: Operand, reads: int) -> Operand:
    """With zeros after each row's channels. `reads` is how often a row may be fetched, on average."""
    *leading, dim = x.shape
    steps = [stride for size, stride in zip(leading, x.strides, strict=False) if size > 1]
    unit = 8 if dim % 16 else 16  # that `Rows` shows the compiler
    is_readable = dim % 8 == 0 and is_aligned(x, 0) and all(step and step % unit == 0 for step in steps)
    is_quick = dim % 16 == 0  # TMA is slow with rows that start or end within a sector of 32 bytes
    if is_readable and x.stride(2) < 2**30 and (is_quick or reads < _READS_THAT_REPAY_A_COPY):
        return x
    copy = x.new_empty(*leading, cdiv(dim, 16) * 16)
    plan.launch(
        copy_tiles,
        (x.numel() // dim // TILE.value,),
        Options(stages=1),
        source=Rows.of(x),
        target=Rows.of(copy),
        extent=extent_of(x, TILE.value),
        DIM=dim,
        PADDED=copy.shape[3],
        CHANNELS=next_power_of_2(copy.shape[3]),
    )
    return copy


@triton.jit(do_not_specialize=["extent"])
def copy_tiles(
    source: Rows, target: Rows, extent: Extent, DIM: tl.constexpr, PADDED: tl.constexpr, CHANNELS: tl.constexpr
) -> None:
    place, channel = locate(tl.program_id(0), 0, extent), tl.arange(0, CHANNELS)[None, :]
    for first in range(0, TILE, _ROWS):
        row = first + tl.arange(0, _ROWS)[:, None]
        store_tile(target, place, row, channel, load_tile(source, place, row, channel, DIM), PADDED)
