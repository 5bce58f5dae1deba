"""Products of a tile's heads with tokens or channels, which callers see with heads as rows in either form."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, shared_memory_descriptor, tensor
from triton.experimental.gluon.language.nvidia.hopper import warpgroup_mma

from ...._runtime.ptx import run


@gluon.constexpr_function
def _layout(columns: int, warps: int) -> gl.NVMMADistributedLayout:
    """ptxas refuses products wider than 128 in a kernel that starts with 128 registers."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, min(columns * 4 // warps, 128), 16])


@gluon.jit
def new_sums(WIDTH: constexpr, FORM: constexpr) -> tensor:
    ROWS: constexpr = WIDTH if FORM.is_transposed else FORM.heads
    COLUMNS: constexpr = FORM.heads if FORM.is_transposed else WIDTH
    return gl.zeros([ROWS, COLUMNS], gl.float32, _layout(COLUMNS, gl.num_warps()))


@gluon.jit
def add_product(
    heads: shared_memory_descriptor, other: shared_memory_descriptor, sums: tensor, ADDS: constexpr, FORM: constexpr
) -> tensor:
    if FORM.is_transposed:
        return warpgroup_mma(other.permute((1, 0)), heads.permute((1, 0)), sums, use_acc=ADDS, is_async=True)
    else:
        return warpgroup_mma(heads, other, sums, use_acc=ADDS, is_async=True)


@gluon.jit
def by_head(sums: tensor, FORM: constexpr) -> tensor:
    """Always in a linear layout: a product's own would repeat a head's one value for each of its columns."""
    sums = sums.permute((1, 0))
    return sums if FORM.is_transposed else sums.permute((1, 0))


@gluon.constexpr_function
def _runs_layout(layout: gl.DistributedLinearLayout) -> gl.DistributedLinearLayout | gl.BlockedLayout:
    """If heads were the product's rows, shuffles within each four lanes are enough."""
    if [0, 1] not in layout.reg_bases:
        return gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0])
    trade = {2: 8, 4: 16, 8: 2, 16: 4}
    registers, lanes = (
        [[row, trade.get(column, column)] for row, column in bases] for bases in (layout.reg_bases, layout.lane_bases)
    )
    return gl.DistributedLinearLayout(sorted(registers), lanes, layout.warp_bases, [], layout.shape)


@gluon.jit
def in_runs(x: tensor) -> tensor:
    """From `by_head`, with eight neighbouring columns in each lane."""
    return gl.convert_layout(x, _runs_layout(x.type.layout))


@gluon.jit
def count_along(x: tensor, AXIS: constexpr) -> tensor:
    return gl.expand_dims(gl.arange(0, x.shape[AXIS], gl.SliceLayout(1 - AXIS, x.type.layout)), 1 - AXIS)


@gluon.jit
def declare_vote() -> None:
    """Once, at the kernel's start."""
    run(".reg .pred exceeds;", "=r", ())


@gluon.constexpr_function
def _vote(count: int, limit: float, barrier: int, threads: int) -> str:
    tests = "".join(f"setp.gt.or.f32 exceeds, ${count + i}, {limit}, exceeds;" for i in range(count))
    return f"mov.pred exceeds, 0; {tests} bar.red.or.pred exceeds, {barrier}, {threads}, exceeds;"


@gluon.constexpr_function
def _constraints(count: int) -> str:
    return ",".join(["=r"] * count + ["f"] * count)


@gluon.jit
def any_exceeds(x: tensor, EACH: constexpr, LIMIT: constexpr, BARRIER: constexpr) -> tensor:
    """Every thread has EACH of x. The role's warps meet once, where Gluon's reduction has them meet three times.

    The answer passes through a named register, so that it comes out as a scalar.
    """
    PTX: constexpr = _vote(EACH, LIMIT, BARRIER, 32 * gl.num_warps())
    gl.inline_asm_elementwise(PTX, _constraints(EACH), [x], gl.int32, False, EACH)
    return run("selp.b32 $0, 1, 0, exceeds;", "=r", ()) != 0
