"""Hostile caches in any named format, made with the kernel's reference writer."""

import math
from types import ModuleType

import torch
from torch import Tensor

from .inputs import POOL_TOKENS, Scales, make_keys, pick


def make_named_cache(
    kernel: ModuleType, kv_format: str, used: Tensor, scales: Scales, unit: float, misalignment: int
) -> Tensor:
    """As `make_cache`. FP4's scales have no range for a `unit` other than 1."""
    (blocks, page_size), stored = used.shape, kernel.cache.formats.FORMATS[kv_format]
    pool_blocks = min(blocks, POOL_TOKENS // page_size)
    keys = make_keys(pool_blocks * page_size, stored.head_dim, False)
    keys = keys.view(pool_blocks, page_size, 1, stored.head_dim // 16, 16)
    if scales == "mixed":
        keys *= 2.0 ** pick([1, 0, 0, -1, -3, -12], (*keys.shape[:-1], 1))
    pool = kernel.reference.quantize_k_cache(keys.flatten(3).bfloat16(), kv_format=kv_format)
    _, pool_scales, _ = kernel.cache.reference.fields(pool, stored)
    if stored.scale_type == "float32":
        factors = pool_scales.view(torch.float32)
        factors *= unit if scales == "powers" else unit * (0.5 + torch.rand_like(factors))
    else:
        assert stored.scale_type == "e8m0" or unit == 1
        pool_scales.copy_(pool_scales.int() + int(math.log2(unit)))

    stride = (page_size + 2) * stored.token_bytes // 16 * 16 + misalignment
    storage = torch.full((misalignment + blocks * stride,), 0xFF, dtype=torch.uint8)
    cache = storage.as_strided((blocks, *pool.shape[1:]), (stride, *pool.stride()[1:]), misalignment)
    cache.copy_(pool if blocks == pool_blocks else pool[torch.randint(pool_blocks, (blocks,))])
    for field in kernel.cache.reference.fields(cache, stored):
        field.masked_fill_(~used[:, :, None], 0xFF)
    return cache
