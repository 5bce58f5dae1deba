"""PTX for code that is written for one thread, as in CUDA.

Gluon's tensors cannot scatter into shared memory, so every value here is a scalar, which differs between threads if it
comes from `thread_number`. Gluon would let only one thread store a scalar, so stores are PTX too. All lanes of a warp
must take the same branches: whatever depends on the lane is a predicate.
"""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime.ptx import run


@gluon.jit
def pure(PTX: constexpr, CONSTRAINTS: constexpr, operands: gl.tuple) -> tensor:
    return gl.inline_asm_elementwise(PTX, CONSTRAINTS, operands, gl.int32, True, 1)


@gluon.constexpr_function
def _guarded(instruction: str) -> str:
    return f"{{ .reg .pred p; setp.ne.b32 p, $1, 0; @p {instruction}; }}"


@gluon.jit
def run_if(condition: tensor, INSTRUCTION: constexpr, CONSTRAINTS: constexpr, operands: gl.tuple) -> None:
    """The operands start at $2."""
    run(_guarded(INSTRUCTION), "=r,r," + CONSTRAINTS, (condition.to(gl.int32),) + operands)


@gluon.jit
def keep_rolled() -> None:
    """Begins a loop that runs once or twice, and whose copies would only have to be fetched."""
    run('.pragma "nounroll";', "=r", ())


@gluon.jit
def thread_number() -> tensor:
    return pure("mov.u32 $0, %tid.x;", "=r", ())


@gluon.jit
def is_at_most(a: tensor, b: tensor) -> tensor:
    """Unsigned."""
    return a.to(gl.uint32) <= b.to(gl.uint32)


@gluon.jit
def load(address: tensor) -> tensor:
    return run("ld.shared.b32 $0, [$1];", "=r,r", (address,))


@gluon.jit
def load_four(address: tensor) -> Any:
    PTX: constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(
        PTX, "=r,=r,=r,=r,r", (address,), (gl.int32, gl.int32, gl.int32, gl.int32), False, 1
    )


@gluon.jit
def store_if(condition: tensor, address: tensor, value: tensor) -> None:
    run_if(condition, "st.shared.b32 [$2], $3", "r,r", (address, value))


@gluon.jit
def store_four(address: tensor, four: gl.tuple) -> None:
    run("st.shared.v4.b32 [$1], {$2, $3, $4, $5};", "=r,r,r,r,r,r", (address, four[0], four[1], four[2], four[3]))


@gluon.jit
def from_lane(x: tensor, lane: tensor) -> tensor:
    return run("shfl.sync.idx.b32 $0, $1, $2, 31, -1;", "=r,r,r", (x, gl.to_tensor(lane)))


@gluon.jit
def over_lanes(OPERATION: constexpr, x: tensor) -> tensor:
    """The warp's "add", "min" or "max"."""
    return run("redux.sync." + OPERATION + ".s32 $0, $1, -1;", "=r,r", (x,))


@gluon.jit
def count_lanes(condition: tensor) -> tensor:
    return over_lanes("add", condition.to(gl.int32))


@gluon.jit
def sum_up_to_lane(x: tensor) -> tensor:
    """This lane's included."""
    STEP: constexpr = (
        "{ .reg .pred p; .reg .b32 y; shfl.sync.up.b32 y|p, $1, $2, 0, -1; mov.b32 $0, $1; @p add.s32 $0, $0, y; }"
    )
    for bit in gl.static_range(5):
        x = run(STEP, "=r,r,r", (x, gl.to_tensor(1 << bit)))
    return x
