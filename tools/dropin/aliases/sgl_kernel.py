"""The FlashMLA inside sglang-kernel, which SGLang used before it took up the package `flash_mla`."""

import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .alias import Alias, Reason, cuda_major
from .flash_mla import LEFT, SPARSE_ON_BLACKWELL, needs_its_own_schedule, wide_fp8_decodes

_PATH = "sgl_kernel.flash_mla"


def _metadata(mla: ModuleType, original: Any) -> Callable[..., Any]:
    def get_mla_metadata(
        cache_seqlens: Any = None,
        num_q_tokens_per_head_k: int | None = None,
        num_heads_k: int | None = None,
        num_heads_q: int | None = None,
        is_fp8_kvcache: bool = False,
        topk: int | None = None,
    ) -> tuple[Any, Any]:
        if cache_seqlens is None:
            return mla.get_mla_metadata()
        sizes = (num_q_tokens_per_head_k, num_heads_k, num_heads_q)
        return mla.get_mla_decoding_metadata(cache_seqlens, *sizes, is_fp8_kvcache, topk)

    return get_mla_metadata


def _decode(mla: ModuleType, original: Any) -> Callable[..., Any]:
    """528 bytes a token are split V4.1, or with metadata in tensors V32_NO_ROPE: what ours takes for legacy."""

    def flash_mla_with_kvcache(
        q: Any,
        k_cache: Any,
        block_table: Any,
        cache_seqlens: Any,
        head_dim_v: int,
        tile_scheduler_metadata: Any,
        num_splits: Any = None,
        softmax_scale: float | None = None,
        causal: bool = False,
        descale_q: Any = None,
        descale_k: Any = None,
        is_fp8_kvcache: bool = False,
        indices: Any = None,
        attn_sink: Any = None,
        extra_k_cache: Any = None,
        extra_indices_in_kvcache: Any = None,
        topk_length: Any = None,
        extra_topk_length: Any = None,
        kv_format: str | None = None,
    ) -> tuple[Any, Any]:
        return mla.flash_mla_with_kvcache(
            q, k_cache, block_table, cache_seqlens, head_dim_v, tile_scheduler_metadata, num_splits, softmax_scale,
            causal, is_fp8_kvcache, indices, attn_sink, extra_k_cache, extra_indices_in_kvcache, topk_length,
            extra_topk_length, use_legacy=True, kv_format=kv_format, descale_q=descale_q, descale_k=descale_k,
        )  # fmt: skip

    return flash_mla_with_kvcache


def _prefill(mla: ModuleType, original: Any) -> Callable[..., Any]:
    """Its statistics are in base 2."""

    def flash_mla_sparse_fwd(
        q: Any, kv: Any, indices: Any, sm_scale: float, d_v: int = 512, attn_sink: Any = None, topk_length: Any = None
    ) -> Any:
        return mla.flash_mla_sparse_fwd(q, kv, indices, sm_scale, d_v, attn_sink, topk_length, return_log2_lse=True)

    return flash_mla_sparse_fwd


def _has_extension() -> bool:
    """The module imports even if its extension does not."""
    return not getattr(sys.modules[_PATH], "_flashmla_import_error", None)


_ADAPTERS = {"get_mla_metadata": _metadata, "flash_mla_with_kvcache": _decode, "flash_mla_sparse_fwd": _prefill}
_LEFT: dict[str, tuple[Reason, ...]] = {
    **LEFT,
    "get_mla_metadata": (lambda: needs_its_own_schedule() if _has_extension() else None,),
    "flash_mla_with_kvcache": (SPARSE_ON_BLACKWELL, wide_fp8_decodes(lambda: _has_extension() and cuda_major() == 9)),
}

ALIASES = {_PATH: Alias("flash-mla", tuple(_ADAPTERS), adapters=_ADAPTERS, left=_LEFT)}
