"""Making, filling and reading the paged FP8 and FP4 caches.

`kv_format` is a name in `formats.FORMATS`. Without it a new cache is V32 for keys of 576 channels and V4 for 512, and
a given one is known by its bytes per token. Several formats have 528 or 288, and those need the name.
"""

import torch
from torch import Tensor

from .._runtime import check_integer
from .formats import FORMATS, new_layout
from .op import APPEND, DEQUANTIZE, QUANTIZE, Append, Dequantize, Quantize
from .recognition import new_format


def allocate_k_cache(
    num_blocks: int,
    page_block_size: int,
    head_dim: int,
    *,
    device: torch.device | str | None = None,
    kv_format: str | None = None,
) -> Tensor:
    """Return a cache whose every key is zero: uint8 [num_blocks, page_block_size, 1, bytes per token].

    Each block is padded to a whole number of records, which keeps it aligned for the fastest path.
    """
    check_integer("num_blocks", num_blocks, least=0)
    check_integer("page_block_size", page_block_size, least=1)
    check_integer("head_dim", head_dim, least=1)
    shape, strides = new_layout(FORMATS[new_format("head_dim", head_dim, kv_format)], num_blocks, page_block_size)
    return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device).zero_()


def quantize_k_cache(k: Tensor, *, kv_format: str | None = None) -> Tensor:
    """Quantise bfloat16 keys [blocks, page_size, 1, 576 or 512] into a new cache, as `allocate_k_cache` lays it out."""
    return QUANTIZE(Quantize(k, kv_format))


def append_k_cache(k_cache: Tensor, k: Tensor, slots: Tensor, *, kv_format: str | None = None) -> None:
    """Quantise bfloat16 keys [tokens, 1, 576 or 512] into `k_cache`, in place.

    `slots` is int32 or int64 [tokens], each `block * page_size + row`. A slot that is negative or beyond the
    cache writes nothing. The others must be distinct, which is not checked.
    """
    APPEND(Append(k_cache, k, slots, kv_format))


def dequantize_k_cache(k_cache: Tensor, *, kv_format: str | None = None) -> Tensor:
    """Return the keys that decode reads from `k_cache`: bfloat16 [blocks, page_size, 1, 576 or 512]."""
    return DEQUANTIZE(Dequantize(k_cache, kv_format))
