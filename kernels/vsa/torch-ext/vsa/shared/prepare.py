"""The one pass over the output's gradient that precedes the backward kernels."""

import triton
import triton.language as tl

from .plan import TILE
from .strided import Strided
from .tiles import load_pooled, load_tile, locate, store_tile


@triton.jit(do_not_specialize=["heads", "tiles", "tiles_per_block"])
def prepare_tiles(
    grad: Strided, sparse: Strided, lse: tl.tensor, statistics: tl.tensor, used_rows: tl.tensor,
    coarse: tl.tensor, coarse_gradient: tl.tensor, gate: Strided, gate_gradient: Strided,
    mixes: tl.tensor, is_gated: tl.tensor, wants_gate_gradient: tl.tensor,
    heads: tl.tensor, tiles: tl.tensor, tiles_per_block: tl.tensor, DIM: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one block, so that it can sum the coarse gradient without atomics."""
    slot = tl.arange(0, TILE)
    row, channel = slot[:, None], tl.arange(0, CHANNELS)[None, :]
    total = tl.zeros([1, CHANNELS], tl.float32)
    for tile in range(tiles_per_block):
        place = locate(tile, tl.program_id(0), heads, tiles, tiles_per_block)
        g = load_tile(grad, place, row, channel, DIM).to(tl.float32)
        # The attention kernels see the gradient in the inputs' precision, and delta must cancel against that.
        rounded = g.to(sparse.data.dtype.element_ty).to(tl.float32)
        delta = tl.sum(rounded * load_tile(sparse, place, row, channel, DIM).to(tl.float32), 1)
        rows = place.number.to(tl.int64) * TILE + slot
        tl.store(statistics + 2 * rows, tl.load(lse + rows))
        tl.store(statistics + 2 * rows + 1, delta)
        # Trailing rows whose gradient is zero, as padding's is, add nothing to any gradient.
        tl.store(used_rows + place.number, tl.max(tl.where(g == 0, 0, row + 1)))
        if wants_gate_gradient != 0:
            store_tile(gate_gradient, place, row, channel, g * load_pooled(coarse, place, channel, DIM), DIM)
        if is_gated != 0:
            g *= load_tile(gate, place, row, channel, DIM).to(tl.float32)
        total += tl.sum(g, 0, keep_dims=True)
    if mixes != 0:
        tl.store(coarse_gradient + tl.program_id(0).to(tl.int64) * DIM + channel, total, channel < DIM)
