"""Which reading of the scales pairs them with their codes.

A block whose largest element stands out has a large scale and small codes. Paired with other blocks' codes, its scale
shows nothing of that.
"""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..layouts import BLOCK, TILE_ROWS
from .stored import Stored

_SAMPLED_TILES = 8
_SAMPLED_PAIRS = 16  # of neighbouring blocks, in each row


def dependences(codes: Stored, readings: Sequence[Callable[[int, int], Tensor]]) -> list[float]:
    """How strongly each reading's scales follow the codes, in standard deviations of what chance gives.

    A reading gives the scales of a range of rows. The rows fill whole tiles, and each has an even number of blocks.
    """
    rows, width = codes.shape
    pairs = width // BLOCK
    if rows == 0 or pairs == 0:
        return [0.0] * len(readings)
    starts = [TILE_ROWS * tile for tile in _spread(rows // TILE_ROWS, _SAMPLED_TILES)]
    columns = _spread(pairs, _SAMPLED_PAIRS)

    def sample(read: Callable[[int, int], Tensor], block_bytes: int) -> Tensor:
        """[tile, row, pair, 2, block_bytes]"""
        tiles = (read(start, start + TILE_ROWS)[:, : 2 * pairs * block_bytes] for start in starts)
        return torch.stack([tile.reshape(TILE_ROWS, pairs, 2, block_bytes)[:, columns] for tile in tiles]).cpu()

    packed = sample(lambda start, stop: codes.rows(start, stop, width), BLOCK // 2)
    fullness = ((packed & 7) + (packed >> 4 & 7)).sum(-1)
    used = (fullness > 0).all(-1)  # a tile of zeros agrees with every reading
    code_steps = _steps(fullness, used)
    agreements = (_steps(sample(read, 1)[..., 0], used) * code_steps for read in readings)
    return [(each.sum().abs() / each.norm().clamp(min=1)).item() for each in agreements]


def _spread(count: int, most: int) -> list[int]:
    taken = min(count, most)
    return [(2 * index + 1) * count // (2 * taken) for index in range(taken)]


def _steps(pairs: Tensor, used: Tensor) -> Tensor:
    """Whether a pair's first block exceeds its second by more than is usual in that tile's column.

    So the sizes of rows do not count, nor those of columns, which the wrong reading partly keeps too.
    """

    def centred(values: Tensor) -> Tensor:
        level = (values * used).sum(1, keepdim=True) / used.sum(1, keepdim=True).clamp(min=1)
        return (values - level) * used

    return centred(centred(pairs[..., 0].float() - pairs[..., 1].float()).sign())
