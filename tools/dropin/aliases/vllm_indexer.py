"""vLLM's indexer: its wrappers of DeepGEMM and of its own extension, and the gates before them."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .alias import Alias, imported_later
from .deep_gemm import Schedules, float32_only


def _adapter(name: str) -> Callable[..., Any]:
    return imported_later("vllm.indexer", name)


def _prefill(kernel: ModuleType, original: Any) -> Callable[..., Any]:
    def fp8_fp4_mqa_logits(
        q: Any, kv: Any, weights: Any, cu_seqlen_ks: Any, cu_seqlen_ke: Any, max_seqlen_k: int, logits_dtype: Any = None
    ) -> Any:
        float32_only(logits_dtype)
        return kernel.fp8_fp4_mqa_logits(q, kv, weights, cu_seqlen_ks, cu_seqlen_ke, max_seqlen_k)

    return fp8_fp4_mqa_logits


def _decode(kernel: ModuleType, original: Any) -> Callable[..., Any]:
    def fp8_fp4_paged_mqa_logits(
        q: Any,
        kv_cache: Any,
        weights: Any,
        context_lens: Any,
        block_tables: Any,
        schedule_metadata: Any,
        max_model_len: int,
        logits_dtype: Any = None,
        indices: Any = None,
    ) -> Any:
        float32_only(logits_dtype)
        return kernel.fp8_fp4_paged_mqa_logits(
            q, kv_cache, weights, context_lens, block_tables, schedule_metadata, max_model_len, indices
        )

    return fp8_fp4_paged_mqa_logits


def _schedule(kernel: ModuleType, original: Any) -> Callable[..., Any]:
    make = SCHEDULES.maker(kernel, original)

    def get_paged_mqa_logits_metadata(context_lens: Any, block_size: int, num_sms: int, indices: Any = None) -> Any:
        return make(context_lens, block_size, num_sms, indices)

    return get_paged_mqa_logits_metadata


SCHEDULES = Schedules()
_LOGITS = {
    "fp8_fp4_mqa_logits": _prefill,
    "fp8_fp4_paged_mqa_logits": _decode,
    "get_paged_mqa_logits_metadata": _schedule,
}
_OPS = ("indexer_k_quant_and_cache", "cp_gather_indexer_k_quant_cache", "top_k_per_row_prefill", "top_k_per_row_decode")
_LEFT = (_adapter("is_left"),)
# These ask `has_deep_gemm` only about the logits.
GATED = (
    "vllm.model_executor.layers.sparse_attn_indexer",
    "vllm.v1.attention.backends.mla.indexer",
    "vllm.models.glm5next.nvidia.sparse_indexer",
    "vllm.models.hy_v4_flash.nvidia.compressed_indexer",
)

ALIASES = {
    "vllm.utils.deep_gemm": Alias(
        "indexer",
        tuple(_LOGITS),
        adapters=_LOGITS,
        left=dict.fromkeys(_LOGITS, _LEFT),
        guards={"fp8_fp4_paged_mqa_logits": SCHEDULES.guard},
        overrides={"get_num_sms": lambda kernel, original: lambda: _adapter("multiprocessors")(original)},
    ),
    "vllm._custom_ops": Alias("indexer", _OPS, left=dict.fromkeys(_OPS, _LEFT)),
    "vllm.model_executor.layers.indexer_topk": Alias("indexer", hook=_adapter("prefer_our_top_k")),
    "vllm.v1.attention.backends.mla.flashmla_sparse": Alias("indexer", hook=_adapter("widen_sparse_backend")),
    **dict.fromkeys(GATED, Alias("indexer", hook=_adapter("open_gate"))),
}
