"""From a product, as a tuple of each thread's registers, to logits in memory.

`x + |x|` is exactly twice `relu(x)`, and an addition has twice the rate of a maximum. `read_scales` takes the 2 back.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from .queries import Queries, threads


@gluon.constexpr_function
def _sum_ptx(heads: int) -> str:
    """The operands are the product and then the weights. It is one statement, so that LLVM leaves it where it is."""
    lines = [".reg .f32 positive"]
    for head in range(heads):
        for key in range(2):
            dot, factors = f"${2 + head // 2 * 4 + 2 * key + head % 2}", f"positive, ${2 + 2 * heads + head}"
            lines += [f"abs.f32 positive, {dot}", f"add.rn.f32 positive, positive, {dot}"]
            lines += [f"fma.rn.f32 ${key}, {factors}, ${key}" if head else f"mul.f32 ${key}, {factors}"]
    return "{ " + "; ".join(lines) + "; }"


@gluon.constexpr_function
def _sum_constraints(heads: int) -> str:
    return "=&f,=&f" + ",f" * 3 * heads


@gluon.jit
def _of_neighbour(x: tensor, DISTANCE: constexpr) -> tensor:
    PTX: constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(PTX, "=f,f,r", (x, gl.to_tensor(DISTANCE)), gl.float32, False, 1)


@gluon.jit
def _sum_heads(dots: gl.tuple, weights: gl.tuple, LANES: constexpr) -> gl.tuple:
    """For a thread's two keys; or if lanes share a query, for the first in an even lane and the second in an odd."""
    HEADS: constexpr = len(weights)
    sums = gl.inline_asm_elementwise(
        _sum_ptx(HEADS), _sum_constraints(HEADS), dots + weights, (gl.float32,) * 2, False, 1
    )
    if LANES == 1:
        return sums
    else:
        is_odd = (threads() & 1) == 1
        own = gl.where(is_odd, sums[1], sums[0]) + _of_neighbour(gl.where(is_odd, sums[0], sums[1]), 1)
        return (own + _of_neighbour(own, 2) if LANES == 4 else own,)


@gluon.jit
def read_scales(first: tensor, APART: constexpr, FACTOR: constexpr, TEAM: constexpr) -> gl.tuple:
    """From shared memory, those of the keys whose logits a thread stores, for products too small by FACTOR."""
    PTX: constexpr = "ld.shared.f32 $0, [$1];"
    scales = ()
    for key in gl.static_range(2 if TEAM.lanes == 1 else 1):
        scales += (gl.inline_asm_elementwise(PTX, "=f,r", (first + key * APART,), gl.float32, False, 1) * (FACTOR / 2),)
    return scales


@gluon.jit
def store_logits(
    dots: gl.tuple, queries: Queries, SET: constexpr, scales: gl.tuple, first_key: tensor, TEAM: constexpr
) -> None:
    sums = _sum_heads(dots, queries.weights[SET], TEAM.lanes)
    position = first_key - queries.starts[SET]
    for key in gl.static_range(len(sums)):
        is_own = (position + 8 * key).to(gl.uint32) < queries.counts[SET]
        gl.store(queries.logits[SET] + position + 8 * key, sums[key] * scales[key], is_own)
