"""Which format a quantised cache holds: by the name that the caller gives, or by its bytes per token."""

from collections.abc import Sequence
from typing import Any

from .._runtime import AnyTensor, UnsupportedError, check_tensor
from .formats import FORMATS, FP8_DTYPES


def checked_name(kv_format: Any, head_dim: Any = None) -> str:
    if not isinstance(kv_format, str):
        raise TypeError(f"kv_format must be a string or None, got {kv_format!r}")
    if kv_format not in FORMATS:
        raise UnsupportedError(f"kv_format must be one of {', '.join(FORMATS)}, got {kv_format!r}")
    if head_dim is not None and head_dim != FORMATS[kv_format].head_dim:
        raise ValueError(f"kv_format {kv_format} holds keys of {FORMATS[kv_format].head_dim} channels, got {head_dim}")
    return kv_format


def recognise(name: str, cache: AnyTensor, candidates: Sequence[str]) -> str:
    """The one candidate that has the cache's bytes per token."""
    widths = " or ".join([str(width) for width in sorted({FORMATS[each].token_bytes for each in candidates})])
    check_tensor(name, cache, ("blocks", "page_size", 1, widths), FP8_DTYPES)
    width = cache.shape[3]
    fitting = [each for each in candidates if FORMATS[each].token_bytes == width]
    if len(fitting) > 1:
        raise ValueError(f"kv_format must say which of {', '.join(fitting)} {name}'s {width} bytes hold, got None")
    if not fitting:
        error = ValueError if any(each.token_bytes == width for each in FORMATS.values()) else UnsupportedError
        raise error(f"{name} must have shape [blocks, page_size, 1, {widths}], got {list(cache.shape)}")
    return fitting[0]


def decoded_formats(head_dim: Any, kv_format: Any, use_legacy: bool) -> list[str]:
    """What decode's main cache may hold."""
    if kv_format is not None:
        return [checked_name(kv_format, head_dim)]
    return [name for name, each in FORMATS.items() if each.head_dim == head_dim]
