"""Which format a quantised cache holds: by the name that the caller gives, or by its bytes per token."""

from collections.abc import Sequence
from typing import Any

from .._runtime import AnyTensor, UnsupportedError, check_tensor
from .formats import FORMATS, FP8_DTYPES, plain_format

# What FlashMLA tells by shape alone, and so takes 528 and 288 bytes for.
_BY_SHAPE = ("V32", "NVFP4", "V4", "V41_INTERLEAVED", "V41_FP4_INTERLEAVED")
_BY_LEGACY_SHAPE = ("V32", "NVFP4", "V4", "V41_SPLIT", "V41_FP4_SPLIT")
_FP4_BESIDE = {"V41_INTERLEAVED": "V41_FP4_INTERLEAVED", "V41_SPLIT": "V41_FP4_SPLIT"}


def _checked_name(kv_format: Any, head_dim: Any) -> str:
    if not isinstance(kv_format, str):
        raise TypeError(f"kv_format must be a string or None, got {kv_format!r}")
    if kv_format not in FORMATS:
        raise UnsupportedError(f"kv_format must be one of {', '.join(FORMATS)}, got {kv_format!r}")
    if head_dim is not None and head_dim != FORMATS[kv_format].head_dim:
        raise ValueError(f"kv_format {kv_format} holds keys of {FORMATS[kv_format].head_dim} channels, got {head_dim}")
    return kv_format


def _recognise(name: str, cache: AnyTensor, candidates: Sequence[str]) -> str:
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


def new_format(name: str, head_dim: Any, kv_format: Any) -> str:
    """Of a cache that is to be made. `name` is that of `head_dim`, for the error."""
    plain_format(name, head_dim)
    if kv_format is None:
        return "V32" if head_dim == 576 else "V4"
    return _checked_name(kv_format, head_dim)


def stored_format(cache: AnyTensor, kv_format: Any, head_dim: Any = None) -> str:
    """Of a cache that is to be written or read back. If its shape fits several, `kv_format` must choose."""
    if kv_format is not None:
        return _recognise("k_cache", cache, [_checked_name(kv_format, head_dim)])
    return _recognise("k_cache", cache, [name for name in FORMATS if head_dim is None or _holds(name, head_dim)])


def decoded_format(cache: AnyTensor, kv_format: Any, head_dim: Any, use_legacy: bool) -> str:
    """Of decode's main cache, with FlashMLA's defaults."""
    if kv_format is None:
        by_shape = _BY_LEGACY_SHAPE if use_legacy else _BY_SHAPE
        return _recognise("k_cache", cache, [name for name in by_shape if _holds(name, head_dim)])
    if isinstance(kv_format, str) and kv_format == "V41":
        kv_format = "V41_SPLIT" if use_legacy else "V41_INTERLEAVED"
    return stored_format(cache, kv_format, head_dim)


def extra_format(extra_cache: AnyTensor, main: str) -> str:
    return _recognise("extra_k_cache", extra_cache, [main, _FP4_BESIDE[main]] if main in _FP4_BESIDE else [main])


def implied_by_tensor_metadata(cache: Any) -> str | None:
    """Every FlashMLA that takes its metadata as bare tensors reads 528 bytes a token as V32_NO_ROPE."""
    return "V32_NO_ROPE" if getattr(cache, "shape", ())[3:] == (FORMATS["V32_NO_ROPE"].token_bytes,) else None


def _holds(name: str, head_dim: Any) -> bool:
    return FORMATS[name].head_dim == head_dim
