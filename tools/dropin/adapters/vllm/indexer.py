"""Where vLLM's indexer runs on ours, and the choices that vLLM then makes differently."""

from collections.abc import Callable
from importlib import import_module
from types import ModuleType
from typing import Any

from vllm import envs
from vllm.platforms import current_platform
from vllm.utils.import_utils import has_deep_gemm

from ...aliases.replacements import replacement_of
from .gates import major


def is_left() -> str | None:
    if not current_platform.is_cuda():
        return "vLLM lays out its indexer's cache in other ways on this platform"
    if major() == 10:
        return "vLLM's indexer has MX scales on this GPU"
    return "VLLM_BATCH_INVARIANT is set" if envs.VLLM_BATCH_INVARIANT else None


def _is_replaced(path: str, name: str) -> bool:
    """The user may have chosen only some kernels or modules."""
    return replacement_of(getattr(import_module(path), name)) is not None


def _serves_logits() -> bool:
    return not is_left() and _is_replaced("vllm.utils.deep_gemm", "fp8_fp4_mqa_logits")


def multiprocessors(original: Callable[[], int]) -> int:
    """vLLM sizes its buffer for a schedule by the platform's count."""
    return original() if has_deep_gemm() else current_platform.num_compute_units()


def open_gate(module: ModuleType) -> None:
    """In this module alone, since the others ask in order to use DeepGEMM's products."""
    vars(module)["has_deep_gemm"] = lambda: _serves_logits() or has_deep_gemm()


def prefer_our_top_k(module: ModuleType) -> None:
    """Left to itself, vLLM decodes with two kernels that it calls with no wrapper."""
    resolve = module.SparseIndexerTopk._resolve_auto

    def choose(self: Any, *args: Any, **kwargs: Any) -> str:
        is_ours = replacement_of(module.ops.top_k_per_row_decode) and not is_left()
        return "per_row" if is_ours else resolve(self, *args, **kwargs)

    module.SparseIndexerTopk._resolve_auto = choose


def widen_sparse_backend(module: ModuleType) -> None:
    """To sm_89 only: before it, vLLM cannot quantise the indexer's queries to FP8."""
    supports = module.FlashMLASparseBackend.supports_compute_capability

    def capability(cls: type, capability: Any) -> bool:
        is_ours = _serves_logits() and _is_replaced("vllm.v1.attention.ops.flashmla", "flash_mla_sparse_fwd")
        return supports(capability) or (is_ours and capability.to_int() == 89)

    module.FlashMLASparseBackend.supports_compute_capability = classmethod(capability)
