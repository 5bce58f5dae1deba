"""SGLang's modules."""

from .alias import Alias, imported_later

_DECODE = ("decode_attention_fwd", "decode_attention_fwd_grouped", "decode_attention_fwd_normal")
# SGLang sizes Lean's scratch by these, and a call that is handed back must find it as SGLang's kernel expects.
_DECODE_DEFAULTS = (
    "_LEAN_BLOCK_M",
    "_lean_decode_launch_params",
    "lean_capture_policy",
    "lean_decode_seqlen_gate",
    "relative_bias_score_mod",
)
_CONVOLUTION = (
    "causal_conv1d",
    "fused_causal_conv1d_update_decode",
    "fused_decode_sconv_metadata",
    "fused_extend_sconv_metadata",
    "precompute_helion_extend_metadata",
    "save_intermediate_conv_windows",
    "update_sconv_cache",
)
_CONVOLUTION_CONSTANTS = (
    *("HIS_ONES", "HIS_PREFIX", "HIS_SEQ_MINUS_EXT", "HIS_ZEROS", "PAD_SLOT_ID", "_FUSED_EXTEND_MAX_B"),
    *("SconvDecodeMetadata", "SconvExtendMetadata", "SconvMetadataOut"),
)
_CACHE_WRITERS = ("fused_draft_extend_sconv_cache", "fused_gather_scatter_to_sconv_cache")
_SCONV_PATH = "sglang.kernels.ops.mamba.inkling_sconv_triton"
_QUANTIZATION = "sglang.srt.layers.quantization"

ALIASES = {
    "sglang.kernels.ops.attention.decode_attention": Alias("lean-attention", _DECODE, _DECODE_DEFAULTS, stand_in=True),
    _SCONV_PATH: Alias("sconv", _CONVOLUTION, _CONVOLUTION_CONSTANTS, stand_in=True),
    "sglang.srt.models.inkling_common.kernels.sconv": Alias(
        "sconv",
        (*_CONVOLUTION, "precompute_helion_decode_metadata"),
        _CONVOLUTION_CONSTANTS,
        stand_in=True,
        moved_to=_SCONV_PATH,
    ),
    "sglang.srt.models.inkling_common.sconv": Alias("sconv", _CACHE_WRITERS, stand_in=True),
    f"{_QUANTIZATION}.marlin_utils_fp4": Alias(
        "nvfp4",
        overrides={
            "prepare_nvfp4_layer_for_marlin": imported_later("sglang.nvfp4", "preparing"),
            "apply_fp4_marlin_linear": imported_later("sglang.nvfp4", "applying"),
        },
    ),
    f"{_QUANTIZATION}.modelopt_quant": Alias("nvfp4", hook=imported_later("sglang.experts", "serve_modelopt")),
    f"{_QUANTIZATION}.compressed_tensors.schemes.compressed_tensors_w4a16_nvfp4_moe": Alias(
        "nvfp4", hook=imported_later("sglang.experts", "serve_compressed_tensors")
    ),
}
