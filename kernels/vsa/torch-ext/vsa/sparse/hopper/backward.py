"""The gradients, in two kernels that each own what they write: there are no atomics, so runs repeat bitwise.

A program whose tile is mostly padding takes narrower products.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor
from triton.experimental.gluon.language.nvidia.hopper.tma import tensor_descriptor

from ...rows import Rows
from ..plans import Slab, open_plan, real_rows
from ..tiles import Gradient, locate
from . import narrow, wide
from .fetch import Described, PairSource, source_of


@gluon.jit
def query_gradient(
    slab: Slab,
    q: Rows,
    grad: Rows,
    k: Described,
    v: Described,
    statistics: tensor,
    used_rows: tensor,
    dq: Gradient,
    DIM: constexpr,
) -> None:
    place = locate(gl.program_id(0), slab.first, slab.extent)
    used = gl.load(used_rows + place.number)
    plan = open_plan(slab.plans, place.plan, used > 0)
    sources = (source_of(k, place, DIM), source_of(v, place, DIM))
    if used > 16:
        wide.query_gradient(q, grad, sources, statistics, dq, place, plan, used, DIM)
    else:
        narrow.query_gradient(q, grad, sources, statistics, dq, place, plan, used, DIM, 16)


@gluon.jit(do_not_specialize=["query_slots"], do_not_specialize_on_alignment=["sizes"])
def key_gradients(
    slab: Slab,
    k: Rows,
    v: Rows,
    q: Described,
    grad: Described,
    statistics_descriptor: tensor_descriptor,
    statistics: tensor,
    query_slots: tensor,
    sizes: tensor,
    dk: Gradient,
    dv: Gradient,
    DIM: constexpr,
) -> None:
    # A video's clipped blocks come last. Their means stand out, so they are selected most, and should start first.
    place = locate(gl.num_programs(0) - 1 - gl.program_id(0), slab.first, slab.extent)
    size = real_rows(sizes, place.tile, slab.extent.tiles_per_block)
    plan = open_plan(slab.plans, place.plan, size > 0)
    sources = (source_of(q, place, DIM), source_of(grad, place, DIM))
    pairs = PairSource(statistics_descriptor, statistics, 2 * (place.number // slab.extent.tiles) * query_slots)
    if size > 32:
        wide.key_gradients(k, v, sources, pairs, dk, dv, place, plan, size, DIM)
    elif size > 16:
        narrow.key_gradients(k, v, sources, pairs, dk, dv, place, plan, size, DIM, 32)
    else:
        narrow.key_gradients(k, v, sources, pairs, dk, dv, place, plan, size, DIM, 16)
