"""The shapes of keys, caches and results, and the checks that recognise them."""

import torch
from torch import Tensor

from ._runtime import check_tensor

VALUE_DIM = 512

# Bytes of cache per token, by the key's channels: the V32 layout, then MODEL1.
TOKEN_BYTES = {576: 656, 512: 584}
HEAD_DIMS = {656: 576, 584: 512}

CACHE_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
PLAIN_DTYPES = (torch.bfloat16, torch.float16)


def check_head_dim(name: str, head_dim: int) -> None:
    if head_dim != 576 and head_dim != 512:
        raise ValueError(f"{name} must be 512 or 576, got {head_dim!r}")


def check_value_dim(name: str, value_dim: int) -> None:
    if value_dim != VALUE_DIM:
        raise ValueError(f"{name} must be {VALUE_DIM}, got {value_dim!r}")


def _check_page_size(name: str, cache: Tensor) -> None:
    if cache.shape[1] < 1:
        raise ValueError(f"{name} must have at least one token per page, got shape {list(cache.shape)}")


def check_plain_cache(name: str, cache: Tensor, q: Tensor, heads: int | str) -> None:
    check_tensor(name, cache, ("blocks", "page_size", heads, q.shape[-1]), (q.dtype,), q.device)
    _check_page_size(name, cache)


def cache_bytes(name: str, cache: Tensor, keys: Tensor | None = None) -> Tensor:
    """Check an FP8 cache, which must suit `keys` (or queries) if given, and view it as uint8."""
    if keys is None:
        check_tensor(name, cache, ("blocks", "page_size", 1, "656 or 584"), CACHE_DTYPES)
    else:
        token_bytes = 656 if keys.shape[-1] == 576 else 584
        check_tensor(name, cache, ("blocks", "page_size", 1, token_bytes), CACHE_DTYPES, keys.device)
    blocks, page_size, _, token_bytes = cache.shape
    if token_bytes != 656 and token_bytes != 584:
        raise ValueError(f"{name} must hold 656 or 584 bytes per token, got {token_bytes}")
    _check_page_size(name, cache)
    if cache.stride(1) != token_bytes and page_size > 1 and blocks > 0:
        raise ValueError(f"{name} must have contiguous pages, got strides {cache.stride()}")
    return cache if cache.dtype == torch.uint8 else cache.view(torch.uint8)


def allocate_decode_outputs(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    batch, s_q, heads, _head_dim = q.shape
    return q.new_empty((batch, s_q, heads, VALUE_DIM)), q.new_empty((batch, s_q, heads), dtype=torch.float32)


def packed(grad: Tensor) -> Tensor:
    """Contiguous and aligned to 16 bytes. Autograd may hand over any strides and any address."""
    is_packed = grad.is_contiguous() and grad.data_ptr() % 16 == 0
    return grad if is_packed else grad.clone(memory_format=torch.contiguous_format)
