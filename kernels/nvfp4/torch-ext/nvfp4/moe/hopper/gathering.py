# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""Each route's token, copied to its row for TMA to load, in the order whose weights decode fastest."""

import triton
import triton.language as tl

from ...product.hopper.activations import arranged
from ...product.widen import SPAN
from ...quantization.decoder import Source, load_values
from ..layer import Routes, is_here
from ..overlap import follow
from ..sorting import Order, fill_tiles

ROUTES = tl.constexpr(16)


@triton.jit
def gather_tokens(
    x: Source, routes: Routes, order: Order, out: tl.tensor, inner: tl.tensor, sizes: tl.tuple, height: tl.tensor
) -> None:
    """The first program lists the tiles instead. If given, `inner` gets zeros in its last span, for its padding."""
    follow(True)
    if tl.program_id(0) == 0:
        fill_tiles(order, routes.experts, height)
    else:
        hidden, inner_stride = sizes
        number, spans = tl.program_id(0) - 1, tl.cdiv(hidden, SPAN)
        route, first = number // spans * ROUTES + tl.arange(0, ROUTES), number % spans * SPAN
        row = tl.load(order.rows + route, route < routes.count, 0).to(tl.int64)[:, None]
        has_row = is_here(routes, tl.load(routes.ids + route, route < routes.count, -1))[:, None]
        values = load_values(x, route // routes.k, routes.count // routes.k, first, hidden, SPAN, 0)
        channel = tl.arange(0, SPAN)[None, :]
        tl.store(out + row * (spans * SPAN) + first + channel, arranged(values), has_row)
        if inner is not None and first == 0:
            tl.store(inner + (row + 1) * inner_stride - SPAN + channel, 0.0, has_row)
