"""The one pass over the output's gradient that precedes the backward kernels."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from ..rows import Rows
from .plans import TILE, Extent
from .tiles import LOG2E, load_pooled, load_tile, locate, store_tile


class Prepared(NamedTuple):
    statistics: Any  # for each query slot: its log-sum-exp, and the delta that its weights' gradients are lessened by
    used_rows: Any  # for each tile: one past its last row with a gradient


class Mixing(NamedTuple):
    """The coarse branch and its gate. Another tensor stands in for each that is absent, and is never touched."""

    coarse: Any
    coarse_gradient: Any
    gate: Rows
    gate_gradient: Rows
    mixes: Any  # flags are floats, on which Triton never specialises
    is_gated: Any
    wants_gate_gradient: Any
    factor: Any  # of the coarse branch; 1 with a gate


@triton.jit(do_not_specialize=["extent"])
def prepare_tiles(
    grad: Rows,
    sparse: Rows,
    lse: tl.tensor,
    lse_gradient: tl.tensor,
    prepared: Prepared,
    mixing: Mixing,
    extent: Extent,
    DIM: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program has one block, so that it can sum the coarse gradient without atomics. `lse_gradient` may be None."""
    slot = tl.arange(0, TILE)
    row, channel = slot[:, None], tl.arange(0, CHANNELS)[None, :]
    total = tl.zeros([1, CHANNELS], tl.float32)
    for tile in range(extent.tiles_per_block):
        place = locate(tile, tl.program_id(0), extent)
        g = load_tile(grad, place, row, channel, DIM).to(tl.float32)
        # The attention kernels see the gradient in the inputs' precision, and delta must cancel against that.
        rounded = g.to(sparse.data.dtype.element_ty).to(tl.float32)
        delta = tl.sum(rounded * load_tile(sparse, place, row, channel, DIM).to(tl.float32), 1)
        rows = place.number.to(tl.int64) * TILE + slot
        # Trailing rows whose gradient is zero, as padding's is, add nothing to any gradient.
        used = tl.max(tl.where(g == 0, 0, row + 1))
        if lse_gradient is not None:
            # A score's gradient is weight * (g . value - delta), and the base-2 lse adds weight * log2(e) * its own.
            slope = tl.load(lse_gradient + rows)
            delta -= slope * LOG2E
            used = tl.maximum(used, tl.max(tl.where(slope == 0, 0, slot + 1)))
        tl.store(prepared.statistics + 2 * rows, tl.load(lse + rows))
        tl.store(prepared.statistics + 2 * rows + 1, delta)
        tl.store(prepared.used_rows + place.number, used)
        if mixing.wants_gate_gradient != 0:
            coarse = load_pooled(mixing.coarse, place, channel, DIM)
            store_tile(mixing.gate_gradient, place, row, channel, g * coarse, DIM)
        if mixing.is_gated != 0:
            g *= load_tile(mixing.gate, place, row, channel, DIM).to(tl.float32)
        total += tl.sum(g, 0, keep_dims=True)
    if mixing.mixes != 0:
        total *= mixing.factor
        tl.store(mixing.coarse_gradient + tl.program_id(0).to(tl.int64) * DIM + channel, total, channel < DIM)
