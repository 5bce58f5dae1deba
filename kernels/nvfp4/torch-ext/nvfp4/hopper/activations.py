"""Activations as 16-bit values, padded to whole spans, in the order in which `widen` yields the weights."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from ..layouts import Matrix, round_up
from ..shared.decoder import load_values
from ..shared.scales import grid_of_tiles, tile_of_program
from .widen import SPAN

_TILE_ROWS, _WARPS = 8, 4


@triton.jit(do_not_specialize=["rows"])
def arrange_span(
    x: tl.tensor, row_stride: tl.tensor, scales: tl.tensor, out: tl.tensor, rows: tl.tensor, depth: tl.tensor,
    LAYOUT: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    tl.extra.cuda.gdc_launch_dependents()  # the product may start to load its weights
    row, first = tile_of_program(depth, ROWS, SPAN)
    values = load_values(x, row_stride, scales, row, rows, first, depth, SPAN, LAYOUT)
    # From [row, thread, step and word, halfword, nibble].
    values = values.reshape(ROWS, 4, 8, 2, 4).permute(0, 2, 4, 1, 3).reshape(ROWS, SPAN)
    starts = out + row * (tl.cdiv(depth, SPAN) * SPAN) + first
    tl.store(starts[:, None] + tl.arange(0, SPAN)[None, :], values, (row < rows)[:, None])


def arrange(x: Matrix) -> Tensor:
    # Decoded values fit either 16-bit type, and the weights decode to float16 in fewer instructions.
    dtype = x.data.dtype if x.scales is None else torch.float16
    out = x.data.new_empty((x.rows, round_up(x.depth, SPAN.value)), dtype=dtype)
    arrange_span[grid_of_tiles(out.shape, _TILE_ROWS, SPAN.value)](
        x.data, x.data.stride(0), x.scales, out, x.rows, x.depth, x.layout, _TILE_ROWS,
        num_warps=_WARPS, enable_fp_fusion=True,
    )  # fmt: skip
    return out
