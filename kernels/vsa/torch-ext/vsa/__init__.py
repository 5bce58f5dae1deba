"""Video Sparse Attention, forward and backward, with FastVideo's interface."""

from . import layers, reference
from ._runtime import explain, warm_up
from .pooling.api import fused_block_mean
from .selection.api import _map_to_index, fused_topk_mask
from .sparse.api import (
    block_sparse_attn,
    block_sparse_attn_128,
    block_sparse_attn_128_bshd,
    block_sparse_attn_256,
    block_sparse_attn_256_bshd,
    block_sparse_attn_from_indices,
    block_sparse_attn_triton,
)
from .sparse.packed import block_sparse_attn_varlen
from .tiling.api import (
    VSA_TILE_SIZE,
    _canonicalize_device,
    build_vsa_metadata,
    construct_variable_block_sizes,
    get_non_pad_index,
    get_reverse_tile_partition_indices,
    get_tile_partition_indices,
)
from .video.api import (
    video_attention,
    video_attention_bshd,
    video_sparse_attn,
    video_sparse_attn_bshd,
    video_sparse_self_attn,
)

__all__ = [
    "VSA_TILE_SIZE",
    "_canonicalize_device",
    "_map_to_index",
    "block_sparse_attn",
    "block_sparse_attn_128",
    "block_sparse_attn_128_bshd",
    "block_sparse_attn_256",
    "block_sparse_attn_256_bshd",
    "block_sparse_attn_from_indices",
    "block_sparse_attn_triton",
    "block_sparse_attn_varlen",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "explain",
    "fused_block_mean",
    "fused_topk_mask",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
    "layers",
    "reference",
    "video_attention",
    "video_attention_bshd",
    "video_sparse_attn",
    "video_sparse_attn_bshd",
    "video_sparse_self_attn",
    "warm_up",
]
