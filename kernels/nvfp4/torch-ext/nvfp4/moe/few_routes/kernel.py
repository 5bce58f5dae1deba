# mypy: disable-error-code="assignment"
"""One route's product, by the dense product's loop for few rows."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided
from ...product.few_rows.kernel import COLUMNS, column_of, sums_of_rows
from ...product.widen import MISSING_FACTOR
from ...quantization.decoder import Source
from ..ending import end, load_alpha
from ..layer import Routes, Weights, is_here, source_of
from ..overlap import follow


@gluon.jit
def multiply_route(
    x: Strided, routes: Routes, weights: Weights, out: tensor, ENDING: constexpr, LOADS: constexpr, OVERLAPS: constexpr
) -> None:
    """The product with an activation comes first, and reads the route's token."""
    WARPS: constexpr = gl.num_warps()
    SUMMED: constexpr = gl.BlockedLayout([WARPS, 2, 1], [1, 16, 2], [1, 1, WARPS], [1, 2, 0])
    route = gl.program_id(2)
    if ENDING.activation is not None:
        follow(OVERLAPS)
    chosen = gl.load(routes.ids + route)
    if ENDING.activation is None:
        follow(OVERLAPS)
    if is_here(routes, chosen):
        expert = (chosen - routes.first_expert).to(gl.int32)
        row = route if ENDING.activation is None else route // routes.k
        line = gl.arange(0, COLUMNS, gl.SliceLayout(1, gl.SliceLayout(0, SUMMED)))[:, None]
        factor = load_alpha(weights, expert, line, ENDING) * MISSING_FACTOR
        own = Source(Strided(x.data + row.to(gl.int64) * x.strides[0], x.strides), None)
        sums = sums_of_rows(own, source_of(weights, expert), 1, weights.columns, weights.depth // 16, LOADS)

        values = end(gl.sum(gl.convert_layout(sums, SUMMED), 0) * factor, weights.limit, ENDING)
        line = gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
        unused = gl.arange(0, LOADS.rows, gl.SliceLayout(0, values.type.layout))[None, :]
        channel, channels = column_of(line * ENDING.alphas) // ENDING.alphas, weights.channels
        gl.store(out + route.to(gl.int64) * channels + channel + unused, values, (channel < channels) & (unused == 0))
