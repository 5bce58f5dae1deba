"""Multi-head latent attention (MLA), dense and sparse, with FlashMLA's interface."""

from . import reference
from .cache import allocate_k_cache, append_k_cache, dequantize_k_cache, quantize_k_cache
from .decode import flash_mla_with_kvcache
from .metadata import FlashMLASchedMeta, get_mla_metadata
from .prefill import flash_mla_sparse_fwd
from .varlen import flash_attn_varlen_func, flash_attn_varlen_kvpacked_func, flash_attn_varlen_qkvpacked_func

__all__ = [
    "FlashMLASchedMeta",
    "allocate_k_cache",
    "append_k_cache",
    "dequantize_k_cache",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "quantize_k_cache",
    "reference",
]
