"""vLLM's modules. The adapters import vLLM, so each is imported only when vLLM asks for it."""

from collections.abc import Callable
from types import ModuleType
from typing import Any

from .alias import Alias, Maker, imported_later
from .flash_mla import wide_fp8_decodes


def _adapter(module: str, name: str) -> Callable[..., Any]:
    return imported_later(f"vllm.{module}", name)


def _wrapping(module: str, name: str) -> Maker:
    return lambda kernel, original: _adapter(module, name)(original)


def _for_placeholder(name: str) -> Maker:
    """Without its extensions, vLLM defines one that only raises. With them, a handed-back call needs its own."""
    return lambda kernel, original: original if _adapter("gates", "has_extensions")() else getattr(kernel, name)


def _paged_decode(kernel: ModuleType, original: Any) -> Any:
    return kernel.decode_attention_fwd_paged


_ATTENTION = (
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
)
_ALL_LEFT = (_adapter("gates", "flash_mla_is_left"),)
_LEFT = dict.fromkeys(_ATTENTION, _ALL_LEFT)
_FP8_LEFT = {
    "flash_mla_with_kvcache_fp8": (*_ALL_LEFT, wide_fp8_decodes(_adapter("gates", "has_fp8_decode"))),
    "get_mla_metadata_dense_fp8": (_adapter("gates", "fp8_schedule_is_left"),),
}
_QUANTIZATION = "vllm.model_executor.layers.quantization"
_SCHEMES = f"{_QUANTIZATION}.compressed_tensors.schemes"
_MOE_METHODS = f"{_QUANTIZATION}.compressed_tensors.compressed_tensors_moe"

ALIASES = {
    "vllm.third_party.flashmla.flash_mla_interface": Alias("flash-mla", _ATTENTION, left=_LEFT, whole=True),
    "vllm.v1.attention.ops.flashmla": Alias(
        "flash-mla",
        (*_ATTENTION, *_FP8_LEFT),
        left=_LEFT | _FP8_LEFT,
        overrides={
            "FlashMLASchedMeta": _for_placeholder("FlashMLASchedMeta"),
            "get_mla_metadata": _for_placeholder("get_mla_metadata"),
            "is_flashmla_dense_supported": _wrapping("gates", "dense_support"),
            "is_flashmla_sparse_supported": _wrapping("gates", "sparse_support"),
        },
    ),
    "vllm.v1.attention.backends.mla.flashmla": Alias("flash-mla", hook=_adapter("gates", "widen_dense_backend")),
    "vllm.models.deepseek_v41.nvidia.model": Alias(
        "flash-mla", overrides={"_select_dsv4_attn_cls": _wrapping("v41", "choosing_flash_mla")}
    ),
    "vllm.v1.attention.ops.triton_decode_attention": Alias(
        "lean-attention",
        ("decode_attention_fwd",),
        adapters={"decode_attention_fwd": _paged_decode},
        left={"decode_attention_fwd": (_adapter("gates", "batch_invariance"),)},
    ),
    "vllm.model_executor.kernels.linear": Alias(
        "nvfp4",
        overrides={"init_nvfp4_linear_kernel": _wrapping("nvfp4", "choosing_ours")},
        hook=_adapter("nvfp4", "separate_compiled_graphs"),
    ),
    f"{_SCHEMES}.compressed_tensors_w4a4_nvfp4": Alias("nvfp4", hook=_adapter("nvfp4", "keep_scales_of_parts")),
    f"{_QUANTIZATION}.modelopt": Alias("nvfp4", hook=_adapter("experts", "serve_modelopt")),
    f"{_MOE_METHODS}.compressed_tensors_moe_w4a4_nvfp4": Alias(
        "nvfp4", hook=_adapter("experts", "serve_compressed_tensors")
    ),
}
