"""Inkling's short convolution, with the interfaces of SGLang and of Transformers."""

from . import layers, reference
from .cache import fused_gather_scatter_to_sconv_cache, update_sconv_cache
from .decode import fused_causal_conv1d_update_decode
from .dense import causal_conv1d_fn, causal_conv1d_update
from .drafts import fused_draft_extend_sconv_cache, save_intermediate_conv_windows
from .fused_metadata import (
    _FUSED_EXTEND_MAX_B,
    HIS_ONES,
    HIS_PREFIX,
    HIS_SEQ_MINUS_EXT,
    HIS_ZEROS,
    fused_decode_sconv_metadata,
    fused_extend_sconv_metadata,
)
from .metadata import (
    PAD_SLOT_ID,
    SconvDecodeMetadata,
    SconvExtendMetadata,
    SconvMetadataOut,
    precompute_helion_decode_metadata,
    precompute_helion_extend_metadata,
)
from .prefill import causal_conv1d

__all__ = [
    "HIS_ONES",
    "HIS_PREFIX",
    "HIS_SEQ_MINUS_EXT",
    "HIS_ZEROS",
    "PAD_SLOT_ID",
    "_FUSED_EXTEND_MAX_B",
    "SconvDecodeMetadata",
    "SconvExtendMetadata",
    "SconvMetadataOut",
    "causal_conv1d",
    "causal_conv1d_fn",
    "causal_conv1d_update",
    "fused_causal_conv1d_update_decode",
    "fused_decode_sconv_metadata",
    "fused_draft_extend_sconv_cache",
    "fused_extend_sconv_metadata",
    "fused_gather_scatter_to_sconv_cache",
    "layers",
    "precompute_helion_decode_metadata",
    "precompute_helion_extend_metadata",
    "reference",
    "save_intermediate_conv_windows",
    "update_sconv_cache",
]
