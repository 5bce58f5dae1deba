"""Making, filling and reading the paged FP8 caches. 576-channel keys take the V32 layout, 512-channel MODEL1."""

import torch
from torch import Tensor

from .._runtime import check_integer
from .formats import format_for, new_layout
from .op import APPEND, DEQUANTIZE, QUANTIZE, Append, Dequantize, Quantize


def allocate_k_cache(
    num_blocks: int, page_block_size: int, head_dim: int, *, device: torch.device | str | None = None
) -> Tensor:
    """Return a cache whose every key is zero: uint8 [num_blocks, page_block_size, 1, bytes per token].

    Each block is padded to a whole number of records, which keeps it aligned for the fastest path.
    """
    check_integer("num_blocks", num_blocks, least=0)
    check_integer("page_block_size", page_block_size, least=1)
    check_integer("head_dim", head_dim, least=1)
    shape, strides = new_layout(format_for("head_dim", head_dim, is_fp8=True), num_blocks, page_block_size)
    return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device).zero_()


def quantize_k_cache(k: Tensor) -> Tensor:
    """Quantise bfloat16 keys [blocks, page_size, 1, 576 or 512] into a new cache, as `allocate_k_cache` lays it out."""
    return QUANTIZE(Quantize(k))


def append_k_cache(k_cache: Tensor, k: Tensor, slots: Tensor) -> None:
    """Quantise bfloat16 keys [tokens, 1, 576 or 512] into `k_cache`, in place.

    `slots` is int32 or int64 [tokens], each `block * page_size + row`. A slot that is negative or beyond the
    cache writes nothing. The others must be distinct, which is not checked.
    """
    APPEND(Append(k_cache, k, slots))


def dequantize_k_cache(k_cache: Tensor) -> Tensor:
    """Return the keys that decode reads from `k_cache`: bfloat16 [blocks, page_size, 1, 576 or 512]."""
    return DEQUANTIZE(Dequantize(k_cache))
