"""On which GPUs vLLM may choose its FlashMLA backends, and on which it keeps its own kernels."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from vllm import envs
from vllm.platforms import current_platform

Support = Callable[[], tuple[bool, str | None]]

# By the first digit of the capability. Datacentre Blackwell has three dense backends of its own.
_DENSE = (8, 9, 12)
# With DeepGEMM's indexer. Ours adds sm_89.
_SPARSE = (9, 10)


def major() -> int:
    """As vLLM finds it, which does not start CUDA. 0 for anything but an NVIDIA GPU."""
    capability = current_platform.get_device_capability() if current_platform.is_cuda() else None
    return 0 if capability is None else capability.major


def has_extensions() -> bool:
    from vllm.v1.attention.ops.flashmla import _is_flashmla_available

    return _is_flashmla_available()[0]


def batch_invariance() -> str | None:
    return "VLLM_BATCH_INVARIANT is set, and ours splits keys by the batch" if envs.VLLM_BATCH_INVARIANT else None


def flash_mla_is_left() -> str | None:
    if not has_extensions():
        return None
    return "vLLM's kernels use Blackwell's tensor cores" if major() == 10 else batch_invariance()


def has_fp8_decode() -> bool:
    return has_extensions() and major() == 9


def fp8_schedule_is_left() -> str | None:
    return "a decode that is handed back needs vLLM's own schedule" if has_fp8_decode() else None


def dense_support(original: Support) -> Support:
    return _widened(original, _DENSE)


def sparse_support(original: Support) -> Support:
    return _widened(original, _SPARSE)


def _widened(original: Support, majors: tuple[int, ...]) -> Support:
    return lambda: (True, None) if major() in majors and not batch_invariance() else original()


def widen_dense_backend(module: ModuleType) -> None:
    backend = module.FlashMLABackend
    supports_capability, supports_combination = backend.supports_compute_capability, backend.supports_combination

    def capability(cls: type, capability: Any) -> bool:
        return capability.major in _DENSE or supports_capability(capability)

    def combination(
        cls: type, head_size: int, dtype: Any, kv_cache_dtype: str | None, *args: Any, **kwargs: Any
    ) -> Any:
        # What is refused here goes to the Triton backend, as it did before.
        if major() != 9 or not has_extensions():
            if head_size not in (512, 576):
                return f"dropin's FlashMLA takes heads of 512 or 576, got {head_size}"
            if (kv_cache_dtype or "").startswith("fp8") and not current_platform.has_device_capability(89):
                return "vLLM cannot quantise queries to FP8 before sm_89"
        return supports_combination(head_size, dtype, kv_cache_dtype, *args, **kwargs)

    backend.supports_compute_capability = classmethod(capability)
    backend.supports_combination = classmethod(combination)
