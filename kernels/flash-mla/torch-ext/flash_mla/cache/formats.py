"""How keys are stored: one record for each format, and the checks that recognise a cache's.

Kernels take a record as a constexpr, and may read only its fields.
"""

from typing import NamedTuple

import torch

from .._runtime import AnyTensor, check_tensor

VALUE_DIM = 512
ROPE_DIM = 64

FP8_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
PLAIN_DTYPES = (torch.bfloat16, torch.float16)


class Format(NamedTuple):
    """An FP8 token's *record* starts with its e4m3 codes. Its last 64 channels, for RoPE, stay bfloat16."""

    head_dim: int
    rope_start: int  # in bytes of a record, or of a 16-bit key
    is_fp8: bool = False
    codes: int = 0
    group: int = 0  # channels that share a scale
    scale_bytes: int = 0  # of a token, padding included
    scales_apart: bool = False  # e8m0, after a page's last record; otherwise float32, after the record's codes
    record_bytes: int = 0
    token_bytes: int = 0  # a cache's last dimension


V32 = Format(576, rope_start=528, is_fp8=True, codes=512, group=128, scale_bytes=16, record_bytes=656, token_bytes=656)
MODEL1 = Format(
    512,
    rope_start=448,
    is_fp8=True,
    codes=448,
    group=64,
    scale_bytes=8,
    scales_apart=True,
    record_bytes=576,
    token_bytes=584,
)
FP8_FORMATS = (V32, MODEL1)
FORMATS = {"V32": V32, "V4": MODEL1}
_PLAIN_FORMATS = tuple(Format(head_dim, rope_start=2 * (head_dim - 64)) for head_dim in (576, 512))
_TOKEN_BYTES = " or ".join(str(each.token_bytes) for each in FP8_FORMATS)


def format_for(name: str, head_dim: int, is_fp8: bool) -> Format:
    """The format in which keys of so many channels are stored. `name` is the number's, for the error."""
    for each in FP8_FORMATS if is_fp8 else _PLAIN_FORMATS:
        if head_dim == each.head_dim:
            return each
    raise ValueError(f"{name} must be 512 or 576, got {head_dim!r}")


def format_of(name: str, cache: AnyTensor) -> Format:
    """An FP8 cache's own format."""
    check_tensor(name, cache, ("blocks", "page_size", 1, _TOKEN_BYTES), FP8_DTYPES)
    for each in FP8_FORMATS:
        if cache.shape[3] == each.token_bytes:
            return each
    raise ValueError(f"{name} must hold {_TOKEN_BYTES} bytes per token, got {cache.shape[3]}")


def new_layout(key_format: Format, blocks: int, page_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A new FP8 cache's shape and strides. Each block is padded to whole records, which keeps it aligned."""
    token_bytes, record_bytes = key_format.token_bytes, key_format.record_bytes
    block_stride = (page_size * token_bytes + record_bytes - 1) // record_bytes * record_bytes
    return (blocks, page_size, 1, token_bytes), (block_stride, token_bytes, token_bytes, 1)


def check_page_size(name: str, cache: AnyTensor) -> None:
    if cache.shape[1] < 1:
        raise ValueError(f"{name} must have at least one token per page, got shape {list(cache.shape)}")


def check_plain_cache(name: str, cache: AnyTensor, q: AnyTensor, heads: int | str) -> None:
    check_tensor(name, cache, ("blocks", "page_size", heads, q.shape[-1]), (q.dtype,), q.device)
    check_page_size(name, cache)


def check_split_cache(cache: AnyTensor, rope_cache: AnyTensor, q: AnyTensor, heads: int | str) -> None:
    """`k_cache` holds the keys' first 512 channels, and `k_rope_cache` the rest."""
    if q.shape[-1] != VALUE_DIM + ROPE_DIM:
        raise ValueError(f"q must have {VALUE_DIM + ROPE_DIM} channels when k_rope_cache is given, got {q.shape[-1]}")
    check_tensor("k_cache", cache, ("blocks", "page_size", heads, VALUE_DIM), (q.dtype,), q.device)
    check_page_size("k_cache", cache)
    check_tensor("k_rope_cache", rope_cache, (*cache.shape[:3], ROPE_DIM), (q.dtype,), q.device)


def checked_bytes(name: str, cache: AnyTensor, key_format: Format, device: torch.device) -> AnyTensor:
    """Check an FP8 cache, and view it as uint8."""
    check_tensor(name, cache, ("blocks", "page_size", 1, key_format.token_bytes), FP8_DTYPES, device)
    check_page_size(name, cache)
    if cache.stride(1) != key_format.token_bytes and cache.shape[1] > 1 and cache.shape[0] > 0:
        raise ValueError(f"{name} must have contiguous pages, got strides {cache.stride()}")
    return cache if cache.dtype == torch.uint8 else cache.view(torch.uint8)
