"""Making, filling and reading the paged FP8 caches. 576-channel keys take the V32 layout, 512-channel MODEL1."""

import torch
from torch import Tensor

from . import _runtime, portable
from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_tensor
from .formats import HEAD_DIMS, TOKEN_BYTES, cache_bytes, check_head_dim


def allocate_k_cache(
    num_blocks: int, page_block_size: int, head_dim: int, *, device: torch.device | str | None = None
) -> Tensor:
    """Return a cache whose every key is zero: uint8 [num_blocks, page_block_size, 1, 656 or 584].

    Each block is padded to a whole number of records, which keeps it aligned for the fastest path.
    """
    sizes = (("num_blocks", num_blocks, 0), ("page_block_size", page_block_size, 1), ("head_dim", head_dim, 1))
    for name, size, least in sizes:
        if not isinstance(size, int):
            raise TypeError(f"{name} must be an integer, got {size!r}")
        if size < least:
            raise ValueError(f"{name} must be at least {least}, got {size}")
    check_head_dim("head_dim", head_dim)
    return _empty_cache(num_blocks, page_block_size, head_dim, device).zero_()


def quantize_k_cache(k: Tensor) -> Tensor:
    """Quantise bfloat16 keys [blocks, page_size, 1, 576 or 512] into a new cache, as `allocate_k_cache` lays it out."""
    check_tensor("k", k, ("blocks", "page_size", 1, "d"), (torch.bfloat16,))
    check_head_dim("k's last dimension", k.shape[3])
    if k.shape[1] < 1:
        raise ValueError(f"k must have at least one token per page, got shape {list(k.shape)}")
    return ops.quantize_k_cache.default(k)


def append_k_cache(k_cache: Tensor, k: Tensor, slots: Tensor) -> None:
    """Quantise bfloat16 keys [tokens, 1, 576 or 512] into `k_cache`, in place.

    `slots` is int32 or int64 [tokens], each `block * page_size + row`. A slot that is negative or beyond the
    cache writes nothing. The others must be distinct, which is not checked.
    """
    check_tensor("k", k, ("tokens", 1, "d"), (torch.bfloat16,))
    check_head_dim("k's last dimension", k.shape[2])
    check_tensor("slots", slots, (k.shape[0],), (torch.int32, torch.int64), k.device)
    ops.append_k_cache.default(cache_bytes("k_cache", k_cache, k), k, slots)


def dequantize_k_cache(k_cache: Tensor) -> Tensor:
    """Return the keys that decode reads from `k_cache`: bfloat16 [blocks, page_size, 1, 576 or 512]."""
    return ops.dequantize_k_cache.default(cache_bytes("k_cache", k_cache))


def _empty_cache(blocks: int, page_size: int, head_dim: int, device: torch.device | str | None) -> Tensor:
    token_bytes, record_bytes = (TOKEN_BYTES[576], 656) if head_dim == 576 else (TOKEN_BYTES[512], 576)
    block_stride = (page_size * token_bytes + record_bytes - 1) // record_bytes * record_bytes
    shape, strides = (blocks, page_size, 1, token_bytes), (block_stride, token_bytes, token_bytes, 1)
    return torch.empty_strided(shape, strides, dtype=torch.uint8, device=device)


torch.library.define(add_op_namespace_prefix("quantize_k_cache"), "(Tensor k) -> Tensor")
torch.library.define(add_op_namespace_prefix("append_k_cache"), "(Tensor(a!) cache, Tensor k, Tensor slots) -> ()")
torch.library.define(add_op_namespace_prefix("dequantize_k_cache"), "(Tensor cache) -> Tensor")


@torch.library.register_fake(add_op_namespace_prefix("quantize_k_cache"))
def _cache_for(k: Tensor) -> Tensor:
    return _empty_cache(k.shape[0], k.shape[1], k.shape[3], k.device)


@torch.library.impl(add_op_namespace_prefix("quantize_k_cache"), "default")
def _quantize(k: Tensor) -> Tensor:
    device, cache = _runtime.describe_device(k.device), _cache_for(k)
    with torch.cuda.device_of(k):
        portable.write_cache(cache, k, None, device)
    return cache


@torch.library.register_fake(add_op_namespace_prefix("append_k_cache"))
def _append_fake(cache: Tensor, k: Tensor, slots: Tensor) -> None:
    return None


@torch.library.impl(add_op_namespace_prefix("append_k_cache"), "default")
def _append(cache: Tensor, k: Tensor, slots: Tensor) -> None:
    device = _runtime.describe_device(k.device)
    with torch.cuda.device_of(k):
        portable.write_cache(cache, k.unsqueeze(1), slots, device)


@torch.library.register_fake(add_op_namespace_prefix("dequantize_k_cache"))
def _keys_for(cache: Tensor) -> Tensor:
    return cache.new_empty((*cache.shape[:3], HEAD_DIMS[int(cache.shape[3])]), dtype=torch.bfloat16)


@torch.library.impl(add_op_namespace_prefix("dequantize_k_cache"), "default")
def _dequantize(cache: Tensor) -> Tensor:
    device, k = _runtime.describe_device(cache.device), _keys_for(cache)
    with torch.cuda.device_of(cache):
        portable.read_cache(cache, k, device)
    return k
