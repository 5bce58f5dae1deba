"""Sparse multi-head latent attention (MLA) with FlashMLA's interface."""

from . import reference
from .cache import allocate_k_cache, append_k_cache, dequantize_k_cache, quantize_k_cache
from .decode import flash_mla_with_kvcache
from .metadata import FlashMLASchedMeta, get_mla_metadata
from .prefill import flash_mla_sparse_fwd

__all__ = [
    "FlashMLASchedMeta",
    "allocate_k_cache",
    "append_k_cache",
    "dequantize_k_cache",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
    "quantize_k_cache",
    "reference",
]
