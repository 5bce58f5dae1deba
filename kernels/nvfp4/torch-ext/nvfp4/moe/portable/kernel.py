# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""One tile of one expert's product, by the dense product's loop."""

import triton
import triton.language as tl

from ...product.portable.kernel import sums_of_tile
from ...quantization.decoder import Source
from ..ending import end, load_alpha
from ..layer import Weights, source_of
from ..sorting import Order, group_at


@triton.jit(do_not_specialize=["x_rows"])
def multiply_group(
    x: Source,
    x_rows: tl.tensor,
    order: Order,
    weights: Weights,
    out: tl.tensor,
    ENDING: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    DEPTH: tl.constexpr,
) -> None:
    """The product with an activation reads tokens, and the other reads rows."""
    across = tl.cdiv(weights.columns, COLUMNS)
    tile, first = tl.program_id(0) // across, tl.program_id(0) % across * COLUMNS
    if tile < tl.load(order.count):
        group = group_at(order.tiles, tile)
        row, is_real = group.row.to(tl.int64) + tl.arange(0, ROWS), tl.arange(0, ROWS) < group.rows
        read = row if ENDING.activation is None else tl.load(order.tokens + row, is_real).to(tl.int64)
        column = first.to(tl.int64) + tl.arange(0, COLUMNS)
        sums = sums_of_tile(
            (x, tl.where(is_real, read, x_rows), x_rows),
            (source_of(weights, group.expert), column, weights.columns),
            weights.depth,
            (0, tl.cdiv(weights.depth, DEPTH)),
            DEPTH,
        )
        values = end(sums * load_alpha(weights, group.expert, column[:, None], ENDING), weights.limit, ENDING)
        channel = (first // ENDING.alphas + tl.arange(0, values.shape[0]))[:, None]
        pointers = out + row[None, :] * weights.channels + channel
        tl.store(pointers, values, is_real[None, :] & (channel < weights.channels))
