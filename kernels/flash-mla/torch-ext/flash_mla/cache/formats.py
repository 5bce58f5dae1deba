"""How keys are stored: one record for each format, and the checks of a cache's layout.

Kernels take a record as a constexpr, and may read only its fields.
"""

from typing import Any, NamedTuple

import torch

from .._runtime import AnyTensor, check_tensor

VALUE_DIM = 512
ROPE_DIM = 64

FP8_DTYPES = (torch.uint8, torch.int8, torch.float8_e4m3fn)
PLAIN_DTYPES = (torch.bfloat16, torch.float16)


class Format(NamedTuple):
    """A quantised token's *record* starts with its codes. Any 64 channels beyond those, for RoPE, have no scale."""

    head_dim: int
    rope_start: int = 0  # in bytes of a record, or of a 16-bit key
    is_fp8: bool = False  # as in FlashMLA, FP4 counts
    codes: int = 0
    code_bits: int = 8  # e4m3; or 4 for e2m1, the even channel in a byte's low half
    rope_bits: int = 16  # bfloat16; or 8 for e4m3; or 0 if all channels are codes
    group: int = 0  # channels that share a scale
    scale_type: str = ""  # "float32", "e8m0", "e4m3", or none
    scale_bytes: int = 0  # of a token, padding included
    scales_start: int = 0  # in bytes of a record
    scales_apart: bool = False  # after a page's last record instead
    scales_transposed: bool = False  # group g's is number 8 * (g % 4) + g // 4
    record_bytes: int = 0
    token_bytes: int = 0  # a cache's last dimension
    name: str = ""  # as `kv_format` gives it


def _interleaved(name: str, head_dim: int, record_bytes: int, **fields: Any) -> Format:
    return Format(head_dim, is_fp8=True, record_bytes=record_bytes, token_bytes=record_bytes, name=name, **fields)


def _split(name: str, head_dim: int, record_bytes: int, **fields: Any) -> Format:
    token_bytes = record_bytes + fields["scale_bytes"]
    return _interleaved(name, head_dim, record_bytes, **fields)._replace(scales_apart=True, token_bytes=token_bytes)


_V32_CODES = {"codes": 512, "group": 128, "scale_type": "float32", "scale_bytes": 16}
_V41_CODES = {"codes": 512, "group": 32, "scale_type": "e8m0", "scale_bytes": 16}
_FP4_CODES = {"codes": 512, "code_bits": 4, "group": 16, "scale_type": "e4m3", "scale_bytes": 32}

_QUANTISED_FORMATS = (
    _interleaved("V32", 576, 656, **_V32_CODES, scales_start=512, rope_start=528),
    _interleaved("V32_NO_ROPE", 512, 528, **_V32_CODES, scales_start=512, rope_bits=0),
    _split("V4", 512, 576, codes=448, group=64, scale_type="e8m0", scale_bytes=8, rope_start=448),
    _interleaved("V41_INTERLEAVED", 512, 528, **_V41_CODES, scales_start=512, rope_bits=0),
    _split("V41_SPLIT", 512, 512, **_V41_CODES, rope_bits=0),
    _interleaved("V41_FP4_INTERLEAVED", 512, 288, **_FP4_CODES, scales_start=256, rope_bits=0),
    _split("V41_FP4_SPLIT", 512, 256, **_FP4_CODES, rope_bits=0),
    _interleaved(
        "NVFP4", 576, 352, **_FP4_CODES, scales_start=320, scales_transposed=True, rope_start=256, rope_bits=8
    ),
)
FORMATS = {each.name: each for each in _QUANTISED_FORMATS}
_PLAIN_FORMATS = tuple(Format(head_dim, rope_start=2 * (head_dim - ROPE_DIM)) for head_dim in (576, 512))
# Dense decode's FP8 cache, by its channels. All of it shares one scale.
BARE_FORMATS = {
    head_dim: _interleaved(
        f"E4M3_{head_dim}", head_dim, head_dim, codes=512, rope_start=512, rope_bits=8 * (head_dim > 512)
    )
    for head_dim in (576, 512)
}


def plain_format(name: str, head_dim: int) -> Format:
    """Of 16-bit keys with so many channels. `name` is the number's, for the error."""
    for each in _PLAIN_FORMATS:
        if head_dim == each.head_dim:
            return each
    raise ValueError(f"{name} must be 512 or 576, got {head_dim!r}")


def new_layout(key_format: Format, blocks: int, page_size: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A new quantised cache's shape and strides. Each block is padded to whole records, which keeps it aligned."""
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
    """Check a quantised cache, and view it as uint8."""
    check_tensor(name, cache, ("blocks", "page_size", 1, key_format.token_bytes), FP8_DTYPES, device)
    check_page_size(name, cache)
    if cache.stride(1) != key_format.token_bytes and cache.shape[1] > 1 and cache.shape[0] > 0:
        raise ValueError(f"{name} must have contiguous pages, got strides {cache.stride()}")
    return cache if cache.dtype == torch.uint8 else cache.view(torch.uint8)
