"""Small ways to steer the compilers, which know neither how few registers a role has nor how slow a spill is."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor


@gluon.jit
def run(PTX: constexpr, CONSTRAINTS: constexpr, operands: gl.tuple) -> tensor:
    """Run PTX, in order, once for each element. $0 is its 32-bit result, and the operands start at $1."""
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, operands, gl.int32, False, 1)


@gluon.jit
def opaque(x: tensor) -> tensor:
    """Hide x from LLVM, which would hoist the addresses made from it out of loops and spill them."""
    return run("mov.b32 $0, $1;", "=r,r", (gl.to_tensor(x),))


@gluon.jit
def pinned(x: tensor) -> tensor:
    """Keep x in a register. ptxas would recompute it from the thread's number, which is slow to read."""
    return run("{ .reg .b32 lane; mov.u32 lane, %laneid; shfl.sync.idx.b32 $0, $1, lane, 31, -1; }", "=r,r", (x,))


@gluon.jit
def uniform(x: tensor) -> tensor:
    """Show ptxas that all lanes agree on x, so that it can live in a uniform register."""
    return run("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", (x,))


@gluon.jit
def _either(a: tensor, b: tensor) -> tensor:
    return a


@gluon.jit
def shared_value(x: tensor, AXIS: constexpr) -> tensor:
    """Drop an axis along which x is constant. ptxas removes the shuffles, whose results go unused."""
    return gl.reduce(x, AXIS, _either)


@gluon.jit
def _add(a: tensor, b: tensor) -> tensor:
    return a + b


@gluon.jit
def running_sum(x: tensor) -> tensor:
    """Of a vector, each element included. Gluon has no `cumsum`."""
    return gl.associative_scan(x, 0, _add)
