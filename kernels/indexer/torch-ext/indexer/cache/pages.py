# mypy: disable-error-code="annotation-unchecked, assignment, misc"
"""The layout of the FP8 key cache: its check, and the addresses in it."""

from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from .._runtime import AnyTensor, Operand, UnsupportedError, check_tensor, varying

CHANNELS, SCALE_BYTES = 128, 4
_TOKEN_BYTES = CHANNELS + SCALE_BYTES


def checked_page_size(name: str, cache: AnyTensor, device: torch.device | None = None) -> Any:
    """Check a cache in any of its three nominal shapes."""
    shapes: dict[Any, tuple] = {2: ("pages", f"page_size * {_TOKEN_BYTES}"), 3: ("pages", "page_size", "bytes")}
    shape = shapes.get(getattr(cache, "ndim", None), ("pages", "page_size", 1, "bytes"))
    check_tensor(name, cache, shape, (torch.uint8,), device, (torch.float8_e4m3fn, torch.float8_e4m3fnuz))
    page_size = cache.shape[1] // _TOKEN_BYTES if cache.ndim == 2 else cache.shape[1]
    if cache.shape[-1] != (page_size * _TOKEN_BYTES if cache.ndim == 2 else _TOKEN_BYTES):
        raise UnsupportedError(f"{name} must have {_TOKEN_BYTES} bytes for each key, got shape {list(cache.shape)}")
    if page_size < 1:
        raise ValueError(f"{name} must have at least one key in a page, got shape {list(cache.shape)}")
    if cache.ndim > 2 and cache.stride(1) != _TOKEN_BYTES and page_size > 1 and cache.shape[0] > 0:
        raise ValueError(f"{name} must have contiguous pages, got strides {cache.stride()}")
    return page_size


class Pages(NamedTuple):
    """A cache, as a kernel's argument."""

    data: Any
    stride: Any
    size: Any  # of a page, in keys
    total: Any

    @classmethod
    def of(cls, cache: Operand, page_size: Any) -> "Pages":
        return cls(cache, cache.stride(0), varying(page_size), varying(cache.shape[0]))


@triton.jit
def key_bytes(cache: Pages, pages: tl.tensor, rows: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to each key's codes [keys, 128], and to the bytes of its scale [keys, 4]."""
    starts, rows = cache.data + pages.to(tl.int64) * cache.stride, rows.to(tl.int64)
    codes, scales = starts + rows * 128, starts + cache.size.to(tl.int64) * 128 + rows * 4
    return codes[:, None] + tl.arange(0, 128)[None, :], scales[:, None] + tl.arange(0, 4)[None, :]
