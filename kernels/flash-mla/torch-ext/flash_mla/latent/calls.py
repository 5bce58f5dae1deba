"""The arguments of prefill and of both decodes, and their checks.

`checked` gives a call as its registered op takes it: with a float for its scale, a quantised cache as uint8, and that
cache's format by its own name.
"""

import math
from typing import Any, NamedTuple

import torch

from .._runtime import AnyTensor, check_strided, check_tensor, is_tensor
from ..cache.formats import (
    FORMATS,
    FP8_DTYPES,
    PLAIN_DTYPES,
    VALUE_DIM,
    Format,
    check_plain_cache,
    check_split_cache,
    checked_bytes,
    plain_format,
)
from ..cache.recognition import decoded_format, extra_format
from ..scale import checked_scale

_E4M3_DTYPES = (torch.float8_e4m3fn, torch.uint8)
_MAIN_NAMES = ("k_cache", "indices", "topk_length")
_EXTRA_NAMES = ("extra_k_cache", "extra_indices_in_kvcache", "extra_topk_length")


class Prefill(NamedTuple):
    q: AnyTensor
    kv: AnyTensor
    indices: AnyTensor
    scale: Any
    sink: AnyTensor
    lengths: AnyTensor
    in_base_2: bool = False
    out: AnyTensor = None

    def checked(self) -> "Prefill":
        q, kv, indices, scale, sink, lengths, in_base_2, out = self
        check_tensor("q", q, ("s_q", "h_q", "d"), PLAIN_DTYPES)
        check_tensor("kv", kv, ("s_kv", 1, format_of_keys(q).head_dim), (q.dtype,), q.device)
        check_tensor("indices", indices, (q.shape[0], 1, "topk"), (torch.int32,), q.device)
        scale = checked_scale("sm_scale", scale)
        _check_sink(sink, q)
        if lengths is not None:
            check_tensor("topk_length", lengths, (q.shape[0],), (torch.int32,), q.device)
        _check_out(out, q)
        return Prefill(q, kv, indices, scale, sink, lengths, in_base_2, out)


class SparseDecode(NamedTuple):
    q: AnyTensor
    cache: AnyTensor
    indices: AnyTensor
    lengths: AnyTensor
    extra_cache: AnyTensor
    extra_indices: AnyTensor
    extra_lengths: AnyTensor
    scale: Any
    sink: AnyTensor
    is_fp8: bool
    batch_invariant: bool
    rope_cache: AnyTensor = None
    kv_format: str | None = None
    use_legacy: bool = False
    out: AnyTensor = None

    def checked(self) -> "SparseDecode":
        q, cache, indices, lengths, extra_cache, extra_indices, extra_lengths, scale, sink, is_fp8, *_ = self
        if is_fp8 or extra_cache is not None:
            refuse_any(("k_rope_cache",), (self.rope_cache,), "is_fp8_kvcache=False and no extra_k_cache")
        check_tensor("q", q, ("b", "s_q", "h_q", "d"), (torch.bfloat16,) if is_fp8 else PLAIN_DTYPES)
        scale = _decode_scale(scale, format_of_keys(q))
        _check_sink(sink, q)
        _check_out(self.out, q)
        extra = (extra_cache, extra_indices, extra_lengths)
        if extra_cache is None or extra_indices is None:
            refuse_any(_EXTRA_NAMES, extra, "both extra_k_cache and extra_indices_in_kvcache")
        kv_format, key_formats = self.formats()
        cache = _checked_cache(_MAIN_NAMES, q, (cache, indices, lengths), key_formats[0], self.rope_cache)
        if extra_cache is not None:
            extra_cache = _checked_cache(_EXTRA_NAMES, q, extra, key_formats[1])
        scopes = (cache, indices, lengths, extra_cache, extra_indices, extra_lengths)
        invariant, rope_cache, use_legacy, out = self.batch_invariant, self.rope_cache, self.use_legacy, self.out
        return SparseDecode(q, *scopes, scale, sink, is_fp8, invariant, rope_cache, kv_format, use_legacy, out)

    def formats(self) -> tuple[str | None, tuple[Format, Format]]:
        """The name of the main cache's format, if it is quantised, and both caches' records."""
        if not self.is_fp8:
            refuse_any(("kv_format",), (self.kv_format,), "a quantised k_cache")
            return None, (format_of_keys(self.q),) * 2
        main = decoded_format(self.cache, self.kv_format, self.q.shape[3], self.use_legacy)
        extra = main if self.extra_cache is None else extra_format(self.extra_cache, main)
        return main, (FORMATS[main], FORMATS[extra])


class DenseDecode(NamedTuple):
    q: AnyTensor
    cache: AnyTensor
    table: AnyTensor
    lengths: AnyTensor
    scale: Any
    causal: bool
    batch_invariant: bool
    leftpad: AnyTensor = None
    rope_cache: AnyTensor = None
    descale_q: AnyTensor = None
    descale_k: AnyTensor = None
    out: AnyTensor = None

    def checked(self) -> "DenseDecode":
        q, cache, table, lengths, scale, _, _, leftpad, rope_cache, descale_q, descale_k, out = self
        if descale_q is descale_k is None and getattr(q, "dtype", None) != torch.float8_e4m3fn:
            check_tensor("q", q, ("b", "s_q", "h_q", "d"), PLAIN_DTYPES)
        else:
            q, cache = self._checked_fp8()
        scale = _decode_scale(scale, format_of_keys(q))
        if rope_cache is None:
            check_plain_cache("k_cache", cache, q, "h_kv")
        else:
            check_split_cache(cache, rope_cache, q, "h_kv")
        batch, heads, kv_heads = q.shape[0], q.shape[2], cache.shape[2]
        if kv_heads < 1 or heads % kv_heads != 0:
            raise ValueError(f"k_cache must have a number of heads that divides q's {heads}, got {kv_heads}")
        check_tensor("block_table", table, (batch, "max_blocks"), (torch.int32,), q.device)
        check_tensor("cache_seqlens", lengths, (batch,), (torch.int32,), q.device)
        if leftpad is not None:
            check_tensor("cache_leftpad", leftpad, (batch,), (torch.int32,), q.device)
        _check_out(out, q)
        return self._replace(q=q, cache=cache, scale=scale)

    def _checked_fp8(self) -> tuple[AnyTensor, AnyTensor]:
        q, cache = self.q, self.cache
        refuse_any(("k_rope_cache",), (self.rope_cache,), "16-bit keys")
        check_tensor("q", q, ("b", "s_q", "h_q", "d"), _E4M3_DTYPES)
        check_tensor("k_cache", cache, ("blocks", "page_size", "h_kv", q.shape[-1]), _E4M3_DTYPES, q.device)
        for name, descale in (("descale_q", self.descale_q), ("descale_k", self.descale_k)):
            check_strided(name, descale, (1,) * min(getattr(descale, "ndim", 1), 1), (torch.float32,), q.device)
        return q.view(torch.uint8), cache.view(torch.uint8)


def dtype_of_output(q: AnyTensor) -> torch.dtype:
    return q.dtype if q.dtype in PLAIN_DTYPES else torch.bfloat16


def format_of_keys(q: AnyTensor) -> Format:
    """Of 16-bit keys."""
    return plain_format("q's last dimension", q.shape[-1])


def check_value_dim(name: str, value_dim: Any) -> None:
    is_single = isinstance(value_dim, int) or math.prod(getattr(value_dim, "shape", ())) == 1
    if not is_single or value_dim != VALUE_DIM:
        raise ValueError(f"{name} must be {VALUE_DIM}, got {value_dim!r}")


def refuse_any(names: tuple[str, ...], values: tuple[object, ...], needed: str) -> None:
    for name, value in zip(names, values, strict=True):
        if value is not None:
            raise ValueError(f"got {name}, which needs {needed}")


def _decode_scale(scale: Any, key_format: Format) -> Any:
    return key_format.head_dim**-0.5 if scale is None else checked_scale("softmax_scale", scale)


def _check_sink(sink: AnyTensor, q: AnyTensor) -> None:
    if sink is not None:
        check_tensor("attn_sink", sink, (q.shape[-2],), (torch.float32,), q.device)


def _check_out(out: AnyTensor, q: AnyTensor) -> None:
    if out is not None:
        check_tensor("out", out, (*q.shape[:-1], VALUE_DIM), (dtype_of_output(q),), q.device)
        steps = zip(out.shape, out.stride(), strict=True)
        if any(stride == 0 and size > 1 for size, stride in steps) and out.numel() > 0:
            raise ValueError(f"out must not repeat an element, got strides {out.stride()}")


def _checked_cache(
    names: tuple[str, ...], q: AnyTensor, scope: tuple[AnyTensor, ...], key_format: Format, rope_cache: AnyTensor = None
) -> AnyTensor:
    """Check one cache with its indices and lengths, and return the cache, as uint8 if it is quantised."""
    (cache_name, indices_name, lengths_name), (cache, indices, lengths) = names, scope
    check_tensor(indices_name, indices, (q.shape[0], q.shape[1], "topk"), (torch.int32,), q.device)
    if lengths is not None:
        check_tensor(lengths_name, lengths, (q.shape[0],), (torch.int32,), q.device)
    if key_format.is_fp8:
        return checked_bytes(cache_name, cache, key_format, q.device)
    if is_tensor(cache) and cache.dtype in FP8_DTYPES:
        raise ValueError(f"is_fp8_kvcache must be True when {cache_name} is {cache.dtype}, got False")
    if rope_cache is None:
        check_plain_cache(cache_name, cache, q, 1)
    else:
        check_split_cache(cache, rope_cache, q, 1)
    return cache
