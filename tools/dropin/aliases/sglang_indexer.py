"""SGLang's own parts of its indexer. Its logits are DeepGEMM's."""

from collections.abc import Callable
from functools import cache
from types import ModuleType
from typing import Any

from .alias import Alias, Maker, cuda_major


def _without_deep_gemm(ours: Callable[[ModuleType], Any]) -> Maker:
    """For a function that looks something up in DeepGEMM, which has no stand-in beside SGLang."""

    def make(kernel: ModuleType, original: Any) -> Any:
        @cache
        def resolve() -> Any:
            try:
                return original()
            except (ImportError, OSError, RuntimeError):  # as in SGLang's own test for DeepGEMM
                return ours(kernel)

        return resolve

    return make


def _store(kernel: ModuleType, original: Any) -> Callable[..., None]:
    def fused_store_index_k_cache(
        key: Any, index_k_with_scale: Any, out_cache_loc: Any, page_size: int = 64, dcp_size: int = 1, dcp_rank: int = 0
    ) -> None:
        if dcp_size != 1:
            raise NotImplementedError(f"dcp_size must be 1, got {dcp_size}")
        kernel.fused_store_index_k_cache(key.flatten(0, -2), index_k_with_scale, out_cache_loc, page_size)

    return fused_store_index_k_cache


# In these three, `deterministic` asks that ties go to the earliest keys, as they always do in ours.
def _ragged(kernel: ModuleType, original: Any) -> Callable[..., None]:
    def topk_transform_ragged_v2(
        scores: Any,
        seq_lens: Any,
        *,
        out_offsets: Any,
        out_indices: Any,
        row_starts: Any = None,
        deterministic: bool = False,
    ) -> None:
        k = out_indices.shape[1]
        kernel.top_k_ragged_transform(scores, out_offsets, seq_lens, k, row_starts=row_starts, out=out_indices)

    return topk_transform_ragged_v2


def _paged(kernel: ModuleType, original: Any) -> Callable[..., None]:
    """`metadata` and `trigger_at_entry` only schedule SGLang's kernel."""

    def topk_transform_paged_v2(
        scores: Any,
        seq_lens: Any,
        page_tables: Any,
        out_page_indices: Any,
        page_size: int,
        metadata: Any,
        out_raw_indices: Any = None,
        *,
        deterministic: bool = False,
        trigger_at_entry: bool = False,
    ) -> None:
        k, out = out_page_indices.shape[1], out_page_indices
        if page_tables is not None:
            kernel.top_k_page_table_transform(
                scores, page_tables, seq_lens, k, page_size=page_size, out=out, out_raw_indices=out_raw_indices
            )
        elif out_raw_indices is None:
            kernel.top_k_ragged_transform(scores, None, seq_lens, k, out=out)
        else:
            raise NotImplementedError("out_raw_indices needs page_tables, got None")

    return topk_transform_paged_v2


def _packed(kernel: ModuleType, original: Any) -> Callable[..., None]:
    def topk_transform_packed_v2(
        scores: Any,
        seq_lens: Any,
        page_tables: Any,
        out_page_indices: Any,
        page_size: int,
        *,
        row_starts: Any,
        row_to_batch: Any = None,
        deterministic: bool = False,
    ) -> None:
        kernel.top_k_page_table_transform(
            scores, page_tables, seq_lens, out_page_indices.shape[1], row_to_batch, row_starts=row_starts,
            page_table_row_starts=seq_lens.new_zeros(len(seq_lens)), page_size=page_size, out=out_page_indices,
        )  # fmt: skip

    return topk_transform_packed_v2


def _tuned_for_blackwell() -> str | None:
    return "SGLang's top-k is exact too, and tuned for this GPU" if cuda_major() == 10 else None


_TOP_K = {"topk_transform_ragged_v2": _ragged, "topk_transform_paged_v2": _paged, "topk_transform_packed_v2": _packed}
_STORE = {"fused_store_index_k_cache": _store}

ALIASES = {
    "sglang.srt.layers.attention.dsa.utils": Alias(
        "indexer",
        overrides={
            "resolve_num_sms": _without_deep_gemm(lambda kernel: kernel.get_num_sms()),
            "resolve_fp8_mqa_logits_fn": _without_deep_gemm(lambda kernel: kernel.fp8_mqa_logits),
            "resolve_fp8_paged_mqa_logits_fn": _without_deep_gemm(lambda kernel: kernel.fp8_paged_mqa_logits),
            "resolve_paged_mqa_logits_metadata_fn": _without_deep_gemm(
                lambda kernel: kernel.get_paged_mqa_logits_metadata
            ),
        },
    ),
    "sglang.kernels.ops.attention.dsv4.topk": Alias(
        "indexer", tuple(_TOP_K), adapters=_TOP_K, left=dict.fromkeys(_TOP_K, (_tuned_for_blackwell,))
    ),
    "sglang.kernels.ops.kvcache.dsa_fused_store_index_cache": Alias("indexer", tuple(_STORE), adapters=_STORE),
    "sgl_kernel.top_k": Alias(
        "indexer", ("fast_topk_v2", "fast_topk_transform_fused", "fast_topk_transform_ragged_fused")
    ),
}
