"""The layout in which the Hopper kernels store a product straight from its registers."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.constexpr_function
def sectors_layout(columns: int) -> gl.DistributedLinearLayout:
    """A product's layout, but with runs of four columns, so that a row's four lanes fill a sector with 16-bit results.

    That takes one exchange between lanes. Longer runs cost more in shuffles than they save in stores.
    """
    registers = [[0, 1], [0, 2], *([0, 1 << bit] for bit in range(4, columns.bit_length() - 1)), [8, 0]]
    lanes = [[0, 8], [0, 4], [1, 0], [2, 0], [4, 0]]
    return gl.DistributedLinearLayout(registers, lanes, [[16, 0], [32, 0]], [], [64, columns])
