"""How a program's eight warps share each part of a step, which takes 32 keys.

The 512 channels come in four *pieces*, each shaped [2 halves, rows, 64], and RoPE's in one of [2, rows, 32].
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

WARPS = 8
KEYS = constexpr(32)
PIECES = constexpr(4)

# In all of these, eight neighbouring lanes share a key, so each thread finds just one key's address.
LANES = constexpr(gl.BlockedLayout([1, 1], [4, 8], [WARPS, 1], [1, 0]))
BY_KEY = constexpr(gl.SliceLayout(1, LANES.value))
PIECE = constexpr(gl.BlockedLayout([1, 1, 8], [1, 4, 8], [1, WARPS, 1], [2, 1, 0]))
ROPE = constexpr(gl.BlockedLayout([1, 1, 8], [2, 4, 4], [1, WARPS, 1], [2, 0, 1]))
# A warp sums 16 channels of each piece for all heads, so each value is read once.
SUMS = constexpr(gl.NVMMADistributedLayout([2, 0], [2, 1, 4], [1, 16, 8]))

# Shared memory, named by a row's bytes.
SWIZZLED_128 = constexpr(gl.SwizzledSharedLayout(8, 1, 8, [2, 1, 0]))
SWIZZLED_64 = constexpr(gl.SwizzledSharedLayout(8, 2, 4, [2, 1, 0]))
VECTOR = constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


@gluon.constexpr_function
def words_layout(words: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, min(words // 8, 4)], [4, 8], [WARPS, 1], [1, 0])


@gluon.constexpr_function
def scores_layout(heads: int) -> gl.NVMMADistributedLayout:
    """A warp takes 16 heads and half of the channels, since no more of the queries fit in its registers."""
    return gl.NVMMADistributedLayout([2, 0], [2, heads // 16, 64 // heads], [1, 16, 8])


@gluon.constexpr_function
def softmax_layout(heads: int) -> gl.BlockedLayout | gl.DistributedLinearLayout:
    """A thread takes both halves of some scores of one head."""
    if heads < 64:
        return gl.BlockedLayout([2, 1, heads // 8], [1, heads // 8, 256 // heads], [1, WARPS, 1], [2, 1, 0])
    # Eight lanes that are served together read heads two apart, which lie in different banks.
    registers = [[0, 0, 1], [0, 0, 2], [0, 0, 16], [1, 0, 0]]
    lanes = [[0, 0, 4], [0, 0, 8], [0, 2, 0], [0, 1, 0], [0, 4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[0, 8, 0], [0, 16, 0], [0, 32, 0]], [], [2, 64, 32])


@gluon.constexpr_function
def operand(index: int, product: gl.NVMMADistributedLayout) -> gl.DotOperandLayout:
    return gl.DotOperandLayout(index, product, 2)


@gluon.constexpr_function
def by_row(layout: gl.BlockedLayout) -> gl.SliceLayout:
    return gl.SliceLayout(0, gl.SliceLayout(2, layout))


@gluon.jit
def down_rows(x: tensor, LAYOUT: constexpr) -> tensor:
    """A vector as [1, rows, 1]."""
    return gl.convert_layout(x, by_row(LAYOUT), assert_trivial=True)[None, :][:, :, None]


@gluon.jit
def channels_of(HALF: constexpr, LAYOUT: constexpr) -> tensor:
    """Their places in a piece, as [2, 1, HALF]."""
    PLANE: constexpr = gl.SliceLayout(1, LAYOUT)
    halves, columns = gl.arange(0, 2, gl.SliceLayout(1, PLANE)), gl.arange(0, HALF, gl.SliceLayout(0, PLANE))
    return (halves[:, None] * HALF + columns[None, :])[:, None, :]
