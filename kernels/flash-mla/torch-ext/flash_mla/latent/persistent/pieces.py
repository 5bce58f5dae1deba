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


def room_for(piece_bytes: int, most: int, device: Device) -> int:
    """How many pieces the scratch holds. A merge's grid has a place for every two."""
    return max(min(SCRATCH_PER_MULTIPROCESSOR * device.multiprocessors // piece_bytes, LONGEST_AXIS), 2 * most)


@gluon.jit
def piece_length(blocks: tensor, most: tensor) -> tensor:
    blocks = gl.maximum(blocks, 1)
    return gl.cdiv(blocks, gl.minimum(gl.cdiv(blocks, PIECE_BLOCKS), most))
