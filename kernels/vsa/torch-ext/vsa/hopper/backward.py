"""The gradients, in two kernels that each own what they write: there are no atomics, so runs repeat bitwise.

A program whose tile is mostly padding takes narrower products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ..shared.plan import Plans, open_plan, real_rows
from ..shared.strided import Strided
from ..shared.tiles import GRID_ARGUMENTS, Gradient, locate
from . import narrow, wide
from .fetch import PairSource, source_of


@gluon.jit(do_not_specialize=GRID_ARGUMENTS)
def query_gradient(
    plans: Plans, first: tensor, heads: tensor, tiles: tensor, tiles_per_block: tensor,
    q: Strided, grad: Strided, k_descriptor: tensor_descriptor, k: Strided, v_descriptor: tensor_descriptor, v: Strided,
    statistics: tensor, used_rows: tensor, dq: Gradient, DIM: constexpr,
) -> None:  # fmt: skip
    place = locate(gl.program_id(0), first, heads, tiles, tiles_per_block)
    used = gl.load(used_rows + place.number)
    plan = open_plan(plans, place.plan, used > 0)
    sources = (source_of(k_descriptor, k, place), source_of(v_descriptor, v, place))
    if used > 16:
        wide.query_gradient(q, grad, sources, statistics, dq, place, plan, used, DIM)
    else:
        narrow.query_gradient(q, grad, sources, statistics, dq, place, plan, used, DIM, 16)


@gluon.jit(do_not_specialize=(*GRID_ARGUMENTS, "query_slots"), do_not_specialize_on_alignment=["sizes"])
def key_gradients(
    plans: Plans, first: tensor, heads: tensor, tiles: tensor, tiles_per_block: tensor,
    k: Strided, v: Strided, q_descriptor: tensor_descriptor, q: Strided, grad_descriptor: tensor_descriptor,
    grad: Strided, statistics_descriptor: tensor_descriptor, statistics: tensor, query_slots: tensor, sizes: tensor,
    dk: Gradient, dv: Gradient, DIM: constexpr,
) -> None:  # fmt: skip
    # A video's clipped blocks come last. Their means stand out, so they are selected most, and should start first.
    place = locate(gl.num_programs(0) - 1 - gl.program_id(0), first, heads, tiles, tiles_per_block)
    size = real_rows(sizes, place.tile, tiles_per_block)
    plan = open_plan(plans, place.plan, size > 0)
    sources = (source_of(q_descriptor, q, place), source_of(grad_descriptor, grad, place))
    pairs = PairSource(statistics_descriptor, statistics, 2 * (place.number // tiles) * query_slots)
    if size > 32:
        wide.key_gradients(k, v, sources, pairs, dk, dv, place, plan, size, DIM)
    elif size > 16:
        narrow.key_gradients(k, v, sources, pairs, dk, dv, place, plan, size, DIM, 32)
    else:
        narrow.key_gradients(k, v, sources, pairs, dk, dv, place, plan, size, DIM, 16)
