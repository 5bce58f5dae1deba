"""Activations as 16-bit values, padded to whole spans, in `widen`'s arranged order, where a thread has 64 of a span."""

import triton
import triton.language as tl

from ...quantization.decoder import Source, load_values
from ...quantization.scales import tile_of_program
from ..widen import SPAN

ROWS = tl.constexpr(8)


@triton.jit(do_not_specialize=["rows"])
def arrange_span(x: Source, out: tl.tensor, rows: tl.tensor, depth: tl.tensor, LAYOUT: tl.constexpr) -> None:
    tl.extra.cuda.gdc_launch_dependents()  # the product may start to load its weights
    row, first = tile_of_program(depth, ROWS, SPAN)
    values = load_values(x, row, rows, first, depth, SPAN, LAYOUT)
    # From [row, thread, step and word, halfword, nibble].
    values = values.reshape(ROWS, 4, 8, 2, 4).permute(0, 2, 4, 1, 3).reshape(ROWS, SPAN)
    starts = out + row * (tl.cdiv(depth, SPAN) * SPAN) + first
    tl.store(starts[:, None] + tl.arange(0, SPAN)[None, :], values, (row < rows)[:, None])
