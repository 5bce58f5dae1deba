"""Activations as 16-bit values, padded to whole spans, in `widen`'s arranged order, where a thread has 64 of a span."""

import triton
import triton.language as tl

from ...quantization.decoder import Source, load_values
from ...quantization.scales import tile_of_program
from ..widen import SPAN

ROWS = tl.constexpr(8)


@triton.jit
def arranged(values: tl.tensor) -> tl.tensor:
    """From [row, thread, step and word, halfword, nibble]."""
    return values.reshape(values.shape[0], 4, 8, 2, 4).permute(0, 2, 4, 1, 3).reshape(values.shape)


@triton.jit
def arranged_place(column: tl.tensor) -> tl.tensor:
    """Where `arranged` puts a column, of any span. Gluon may call it too."""
    return column & -SPAN | (column >> 3 & 7) << 5 | (column & 3) << 3 | (column >> 6 & 3) << 1 | column >> 2 & 1


@triton.jit(do_not_specialize=["rows"])
def arrange_span(x: Source, out: tl.tensor, rows: tl.tensor, depth: tl.tensor, LAYOUT: tl.constexpr) -> None:
    tl.extra.cuda.gdc_launch_dependents()  # the product may start to load its weights
    row, first = tile_of_program(depth, ROWS, SPAN)
    values = load_values(x, row, rows, first, depth, SPAN, LAYOUT)
    values = arranged(values)
    starts = out + row * (tl.cdiv(depth, SPAN) * SPAN) + first
    tl.store(starts[:, None] + tl.arange(0, SPAN)[None, :], values, (row < rows)[:, None])
