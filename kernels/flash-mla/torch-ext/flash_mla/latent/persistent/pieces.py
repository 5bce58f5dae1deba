"""Batch-invariant decode cuts a request's keys into *pieces* by its own length alone.

Workers still take equal shares of all blocks, but run the pieces that start in their share, and run those whole. Every
piece leaves a partial result in a place of its own, so a large batch goes in rounds that reuse one scratch.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language import constexpr, tensor

from ..._runtime import Device, cdiv

# Shorter pieces would make a lone request quicker, and a full batch slower: each costs about four blocks.
PIECE_BLOCKS = constexpr(10)
SCRATCH_PER_MULTIPROCESSOR = 2 << 20
LONGEST_AXIS = 65535  # CUDA's limit on a grid's second and third


def most_pieces(blocks: int, workers: int) -> int:
    """Of a request with up to so many blocks. Alone on 3/8 of its workers, it takes under twice as long as on all."""
    return max(min(cdiv(blocks, PIECE_BLOCKS.value), 3 * workers // 8), 1)


def rounds_of(count: int, bytes_each: int, device: Device) -> list[tuple[int, int]]:
    """The start and stop of each. The first is the largest."""
    room = SCRATCH_PER_MULTIPROCESSOR * device.multiprocessors // bytes_each
    rounds = int(cdiv(count, min(max(room, 1), LONGEST_AXIS)))
    return [(cdiv(count * number, rounds), cdiv(count * (number + 1), rounds)) for number in range(rounds)]


@gluon.jit
def piece_length(blocks: tensor, most: tensor) -> tensor:
    blocks = gl.maximum(blocks, 1)
    return gl.cdiv(blocks, gl.minimum(gl.cdiv(blocks, PIECE_BLOCKS), most))
