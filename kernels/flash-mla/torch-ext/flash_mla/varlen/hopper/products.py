"""One warpgroup's products with tiles of pieces."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma, warpgroup_mma_wait

from .protocol import ROWS


@gluon.constexpr_function
def product_layout(columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, columns, 16])


@gluon.jit
def zero_tile(COLUMNS: constexpr) -> tensor:
    return gl.zeros([ROWS, COLUMNS], gl.float32, product_layout(COLUMNS))


@gluon.jit
def zeros_like_pieces(pieces: gl.tuple) -> gl.tuple:
    totals = ()
    for i in gl.static_range(len(pieces)):
        totals += (zero_tile(pieces[i].shape[1]),)
    return totals


@gluon.jit
def start_dots(own: gl.tuple, others: gl.tuple) -> gl.base_value:
    """Each own row's dot product with each of the others: one product for every piece."""
    products = zero_tile(others[0].shape[0])
    for i in gl.static_range(len(own)):
        products = warpgroup_mma(own[i], others[i].permute((1, 0)), products, use_acc=i > 0, is_async=True)
    return products


@gluon.jit
def as_operand(weights: tensor, DTYPE: constexpr, COLUMNS: constexpr) -> tensor:
    return gl.convert_layout(weights.to(DTYPE), gl.DotOperandLayout(0, product_layout(COLUMNS), 2), assert_trivial=True)


@gluon.jit
def start_sums(totals: gl.tuple, weights: tensor, rows: gl.tuple) -> gl.tuple:
    """Add the weighted rows. `weights` come from `as_operand`, and must be kept until the wait."""
    pending = ()
    for i in gl.static_range(len(totals)):
        operand = as_operand(weights, weights.dtype, rows[i].shape[1])
        pending += (warpgroup_mma(operand, rows[i], totals[i], is_async=True),)
    return pending


@gluon.jit
def finish_sums(pending: gl.tuple, weights: tensor) -> gl.tuple:
    if len(pending) == 1:
        lead, weights = warpgroup_mma_wait(0, deps=[pending[0], weights])
        return (lead,)
    else:
        lead, tail, weights = warpgroup_mma_wait(0, deps=[pending[0], pending[1], weights])
        return lead, tail


@gluon.jit
def columns_of(x: tensor) -> gl.tuple:
    """Each element's column, as a constant and what its lane adds. Compared apart, they take no registers."""
    column = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    return column & ~6, column & 6


@gluon.jit
def hide_unseen(x: tensor, last_seen: tensor, first_key: tensor, PACK: constexpr, FILLING: constexpr) -> tensor:
    """Rows are queries and columns are keys. `last_seen` is the first row's last key."""
    key, lane = columns_of(x)
    if first_key < 0:
        x = gl.where(key >= -first_key - lane, x, FILLING)
    if first_key + x.shape[1] - 1 > last_seen:
        row = gl.arange(0, x.shape[0], gl.SliceLayout(1, x.type.layout))[:, None]
        # A thread's two rows lie 8 apart, and so can share comparisons.
        x = gl.where(key - (row & 8) // PACK <= last_seen - first_key + (row & ~8) // PACK - lane, x, FILLING)
    return x
