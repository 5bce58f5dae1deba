"""One tile of one expert's product, by the dense product's loop, which can copy any rows of activations."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Strided, address
from ...product.ampere import layouts
from ...product.ampere.layouts import COLUMNS
from ...product.ampere.stages import copies_of, new_stages, rows_of_tile
from ...product.ampere.sums import sums_of_tile
from ...product.widen import MISSING_FACTOR
from ..ending import end, load_alpha
from ..layer import Weights, source_of
from ..sorting import Order, group_at


@gluon.jit
def _with_alpha(sums: tensor, weights: Weights, expert: tensor, ENDING: constexpr) -> tensor:
    line = gl.arange(0, COLUMNS, gl.SliceLayout(1, sums.type.layout))[:, None]
    return sums * (load_alpha(weights, expert, line, ENDING) * MISSING_FACTOR)


@gluon.jit(do_not_specialize=["x"])
def multiply_warp_group(
    x: Strided, order: Order, weights: Weights, out: tensor, ENDING: constexpr, TILE: constexpr, ALIGNMENT: constexpr
) -> None:
    """The product with an activation reads tokens, and the other reads rows."""
    across = gl.cdiv(weights.columns, COLUMNS)
    tile, first = gl.program_id(0) // across, gl.program_id(0) % across * COLUMNS
    group = group_at(order.tiles, tile)
    if tile >= gl.load(order.count):
        return
    read = group.row + gl.minimum(rows_of_tile(TILE), group.rows - 1)
    if ENDING.activation is not None:
        read = gl.load(order.tokens + read)
    stages, source = new_stages(x.data.dtype.element_ty, TILE), source_of(weights, group.expert)
    copies = copies_of(stages, address(x, (read,)), source, first, weights.columns, weights.depth, ALIGNMENT)
    sums = sums_of_tile(stages, copies, gl.to_tensor(0), weights.depth, TILE, ALIGNMENT)

    if TILE.parts == 1 and ENDING.activation is None:  # rounded first, half as many bytes change threads
        values = _with_alpha(gl.sum(sums, 0), weights, group.expert, ENDING).to(out.dtype.element_ty)
        values = gl.convert_layout(values, gl.SliceLayout(0, layouts.stored(1, 16, gl.num_warps())))
    else:
        sums = gl.sum(gl.convert_layout(sums, layouts.stored(TILE.parts, 32, gl.num_warps())), 0)
        values = end(_with_alpha(sums, weights, group.expert, ENDING), weights.limit, ENDING)
    channel = first // ENDING.alphas + gl.arange(0, values.shape[0], gl.SliceLayout(1, values.type.layout))[:, None]
    row, channels = gl.arange(0, TILE.rows, gl.SliceLayout(0, values.type.layout))[None, :], weights.channels
    pointers = out + (group.row + row).to(gl.int64) * channels + channel
    gl.store(pointers, values, (channel < channels) & (row < group.rows))
