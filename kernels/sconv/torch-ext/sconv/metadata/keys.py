"""What a step's metadata holds, and SGLang's constants."""

from typing import TypedDict

from torch import Tensor

PAD_SLOT_ID = -1

HIS_ZEROS, HIS_PREFIX, HIS_SEQ_MINUS_EXT, HIS_ONES = range(4)

# SGLang's own limit, for the code that imports it. Nothing here is bound by it.
_FUSED_EXTEND_MAX_B = 2047

# In the order of a fused call's results.
KEYS = ("query_start_loc", "has_initial_state", "cache_mask", "safe_idx", "cu", "si")


class SconvDecodeMetadata(TypedDict):
    """The arguments of `causal_conv1d` that describe the batch."""

    cache_mask: Tensor  # bool [B, 1, 1]: the sequence has a history, and is not padding
    safe_idx: Tensor  # int64 [B]: its slot, or 0 for padding
    cu: Tensor  # int64 [B + 1]: the running total of the lengths, from 0
    si: Tensor  # int32 [T]: each token's sequence


class SconvExtendMetadata(SconvDecodeMetadata):
    """The same keys, for sequences of any lengths."""


class SconvMetadataOut(SconvDecodeMetadata):
    """All that a fused call fills."""

    query_start_loc: Tensor  # int32 [B + 1], equal to `cu`
    has_initial_state: Tensor  # bool [B]
