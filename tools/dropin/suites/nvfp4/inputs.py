"""Random NVFP4 matrices, and values that are hard to quantise."""

import torch
from torch import Tensor
from torch.nn.functional import pad

NAN_SCALE = 0x7F

# The bytes that a matrix's scales are drawn from, the last excluded.
SCALE_BYTES = {"usual": (0x28, 0x46), "subnormal": (0, 8), "largest": (0x78, 0x7F), "any": (0, 0x7F)}


def random_codes(rows: int, depth: int, gap: int = 0) -> Tensor:
    """`gap` bytes before each row move it off its alignment, unless they are a multiple of 16."""
    return torch.randint(256, (rows, gap + depth // 2), dtype=torch.uint8)[:, gap:]


def random_scales(rows: int, depth: int, kind: str = "usual") -> Tensor:
    return torch.randint(*SCALE_BYTES[kind], (rows, depth // 16), dtype=torch.uint8)


def tile_scales(linear: Tensor, tile_rows: int = 128) -> Tensor:
    """In the 128x4 or the 8x4 layout, with NaN as padding."""
    padded = pad(linear, (0, -linear.shape[1] % 4, 0, -linear.shape[0] % tile_rows), value=NAN_SCALE)
    rows, width = padded.shape
    stacked = min(tile_rows, 32)
    return (
        padded.view(rows // tile_rows, tile_rows // stacked, stacked, width // 4, 4)
        .transpose(1, 3)
        .reshape(rows, width)
    )


def values_to_quantize(shape: tuple[int, ...], dtype: torch.dtype, kind: str) -> Tensor:
    """One of these kinds:

    normal  with blocks of very different sizes, so that scales are normal, subnormal and zero
    ties    multiples of 1/4 up to 6, times powers of two: at a global scale of 1, most lie between two codes
    bits    any bits, in which most blocks are finite
    """
    blocks = (*shape[:-1], shape[-1] // 16)
    if kind == "normal":
        values = torch.randn(*blocks, 16) * 2.0 ** -(torch.rand(*blocks, 1).pow(4) * 24)
    elif kind == "ties":
        values = torch.randint(-24, 25, (*blocks, 16)) / 4
        values[..., 5] = 6
        values *= 2.0 ** torch.randint(-11, 10, (*blocks, 1))
    else:
        return torch.randint(256, (*shape[:-1], shape[-1] * dtype.itemsize), dtype=torch.uint8).view(dtype)
    return values.flatten(-2).to(dtype)
