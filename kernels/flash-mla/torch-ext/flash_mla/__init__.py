"""Multi-head latent attention (MLA), dense and sparse, with FlashMLA's interface."""

from . import fused_norm_rope_attn_rope_cast, reference
from ._runtime import explain, warm_up
from .cache.api import allocate_k_cache, append_k_cache, dequantize_k_cache, quantize_k_cache
from .latent.api import flash_mla_sparse_fwd, flash_mla_with_kvcache, flash_mla_with_kvcache_fp8
from .latent.metadata import FlashMLASchedMeta, get_mla_decoding_metadata, get_mla_metadata, get_mla_metadata_dense_fp8
from .latent_backward import op as _latent_backward  # noqa: F401 (it registers the op)
from .misuse import missing_attribute as __getattr__  # noqa: F401
from .varlen.api import flash_attn_varlen_func, flash_attn_varlen_kvpacked_func, flash_attn_varlen_qkvpacked_func

__all__ = [
    "FlashMLASchedMeta",
    "allocate_k_cache",
    "append_k_cache",
    "dequantize_k_cache",
    "explain",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "fused_norm_rope_attn_rope_cast",
    "get_mla_decoding_metadata",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
    "quantize_k_cache",
    "reference",
    "warm_up",
]
