"""A set's product with a tile of keys, as a tuple of each thread's registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor


@gluon.constexpr_function
def _product_ptx(columns: int) -> str:
    """Both sides have rows of 128 swizzled bytes. The operands are their addresses, in units of 16 bytes."""
    count = columns // 2
    sums = ", ".join(f"${register}" for register in range(count))
    lines = [".reg .b64 keys, heads", ".reg .pred adds", "wgmma.fence.sync.aligned"]
    lines += [f"mov.b64 keys, {{${count}, 0x40000040}}", f"mov.b64 heads, {{${count + 1}, 0x40000040}}"]
    for step in range(4):
        lines += ["add.u64 keys, keys, 2", "add.u64 heads, heads, 2"] if step else []
        lines += [f"setp.ne.u32 adds, {step}, 0"]
        lines += [f"wgmma.mma_async.sync.aligned.m64n{columns}k32.f32.e4m3.e4m3 {{{sums}}}, keys, heads, adds, 1, 1"]
    return "{ " + "; ".join(lines) + "; wgmma.commit_group.sync.aligned; }"


@gluon.constexpr_function
def _fresh(count: int) -> str:
    return "=f," * count + "r,r"


@gluon.constexpr_function
def _in_place(count: int) -> str:
    return "=f," * count + ",".join(map(str, range(count)))


@gluon.constexpr_function
def _wait_ptx(others: int) -> str:
    return f"wgmma.wait_group.sync.aligned {others};"


@gluon.jit
def start_product(keys: tensor, heads: tensor, COLUMNS: constexpr) -> gl.tuple:
    COUNT: constexpr = COLUMNS // 2
    return gl.inline_asm_elementwise(
        _product_ptx(COLUMNS), _fresh(COUNT), (keys, heads), (gl.float32,) * COUNT, False, 1
    )


@gluon.jit
def await_product(dots: gl.tuple, LATER: constexpr) -> gl.tuple:
    """`LATER` products, started after this one, may still be running."""
    COUNT: constexpr = len(dots)
    return gl.inline_asm_elementwise(_wait_ptx(LATER), _in_place(COUNT), dots, (gl.float32,) * COUNT, False, 1)
