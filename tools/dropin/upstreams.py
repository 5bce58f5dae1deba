"""Which of each upstream's modules hold which of a kernel's exports."""

from typing import NamedTuple


class Alias(NamedTuple):
    kernel: str
    # Put in place of an installed module's own. None takes all the kernel's exports, and leaves that module unloaded.
    names: tuple[str, ...] | None
    # Only added if the module lacks them, since the rest of the framework relies on its own.
    defaults: tuple[str, ...] = ()
    # The kernel's submodule that is the whole module where the framework is not installed.
    stand_in: str | None = None


_VIDEO = ("video_sparse_attn", "video_sparse_attn_bshd")
_SPARSE = ("block_sparse_attn", "block_sparse_attn_from_indices")
_TILING = (
    "VSA_TILE_SIZE",
    "build_vsa_metadata",
    "construct_variable_block_sizes",
    "get_non_pad_index",
    "get_reverse_tile_partition_indices",
    "get_tile_partition_indices",
)
_LARGE_BLOCKS = tuple(f"block_sparse_attn_{size}{layout}" for size in (128, 256) for layout in ("", "_bshd"))
_DECODE = (
    "_LEAN_BLOCK_M",
    "_lean_decode_launch_params",
    "decode_attention_fwd",
    "decode_attention_fwd_grouped",
    "decode_attention_fwd_normal",
    "lean_capture_policy",
    "lean_decode_seqlen_gate",
)
_CONVOLUTION = (
    "causal_conv1d",
    "fused_causal_conv1d_update_decode",
    "fused_decode_sconv_metadata",
    "fused_extend_sconv_metadata",
    "precompute_helion_decode_metadata",
    "precompute_helion_extend_metadata",
    "save_intermediate_conv_windows",
    "update_sconv_cache",
)
_CONVOLUTION_CONSTANTS = (
    *("HIS_ONES", "HIS_PREFIX", "HIS_SEQ_MINUS_EXT", "HIS_ZEROS", "PAD_SLOT_ID", "_FUSED_EXTEND_MAX_B"),
    *("SconvDecodeMetadata", "SconvExtendMetadata", "SconvMetadataOut"),
)
_CACHE_WRITERS = ("fused_draft_extend_sconv_cache", "fused_gather_scatter_to_sconv_cache")
_QUANTIZERS = (
    "block_scale_interleave",
    "nvfp4_block_scale_interleave",
    "e2m1_and_ufp8sf_scale_to_float",
    "fp4_quantize",
    "nvfp4_quantize",
)
_ROW_SPLIT = ("_mm_fp4", "_mm_fp4_chunked", "_mm_fp4_row_chunks", "_mm_fp4_row_split")

ALIASES = {
    "flash_mla": Alias("flash-mla", None),
    "flash_mla.flash_mla_interface": Alias("flash-mla", None),
    "sglang.kernels.ops.attention.decode_attention": Alias("lean-attention", _DECODE, ("relative_bias_score_mod",)),
    "fastvideo_kernel": Alias("vsa", (*_VIDEO, *_SPARSE, "block_sparse_attn_varlen", *_TILING)),
    "fastvideo_kernel.ops": Alias("vsa", _VIDEO),
    "fastvideo_kernel.block_sparse_attn": Alias("vsa", (*_SPARSE, "block_sparse_attn_triton", "_map_to_index")),
    "fastvideo_kernel.block_sparse_attn_256": Alias("vsa", _LARGE_BLOCKS),
    "fastvideo_kernel.block_sparse_attn_varlen": Alias("vsa", ("block_sparse_attn_varlen",)),
    "fastvideo_kernel.triton_kernels.fused_compress_topk": Alias("vsa", ("fused_block_mean", "fused_topk_mask")),
    "fastvideo_kernel.vsa_utils": Alias("vsa", (*_TILING, "_canonicalize_device")),
    # Only the modules that re-export these. FlashInfer's MXFP4 functions call them where they are defined.
    "flashinfer": Alias("nvfp4", (*_QUANTIZERS, "mm_fp4"), ("SfLayout",)),
    "flashinfer.fp4_quantization": Alias("nvfp4", _QUANTIZERS, ("SfLayout",)),
    "flashinfer.quantization": Alias("nvfp4", _QUANTIZERS, ("SfLayout",)),
    "flashinfer.gemm": Alias("nvfp4", ("mm_fp4",)),
    "fastvideo.layers.quantization.nvfp4_config": Alias("nvfp4", _ROW_SPLIT, stand_in="row_split"),
    "sglang.srt.models.inkling_common.kernels.sconv": Alias("sconv", _CONVOLUTION, _CONVOLUTION_CONSTANTS),
    "sglang.srt.models.inkling_common.sconv": Alias("sconv", _CACHE_WRITERS),
}
