"""Inkling's short convolution, with the interfaces of SGLang and of Transformers."""

from . import layers, reference
from ._runtime import explain, warm_up
from .dense.api import causal_conv1d_fn, causal_conv1d_update
from .metadata.api import fused_decode_sconv_metadata, fused_extend_sconv_metadata
from .metadata.keys import (
    _FUSED_EXTEND_MAX_B,
    HIS_ONES,
    HIS_PREFIX,
    HIS_SEQ_MINUS_EXT,
    HIS_ZEROS,
    PAD_SLOT_ID,
    SconvDecodeMetadata,
    SconvExtendMetadata,
    SconvMetadataOut,
)
from .metadata.unfused import precompute_helion_decode_metadata, precompute_helion_extend_metadata
from .packed.api import causal_conv1d, fused_causal_conv1d_update_decode
from .windows.api import (
    fused_draft_extend_sconv_cache,
    fused_gather_scatter_to_sconv_cache,
    save_intermediate_conv_windows,
    update_sconv_cache,
)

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
    "explain",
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
    "warm_up",
]
