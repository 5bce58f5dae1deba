"""FlashInfer's modules."""

from .alias import Alias, cuda_major

_QUANTIZERS = (
    "block_scale_interleave",
    "nvfp4_block_scale_interleave",
    "e2m1_and_ufp8sf_scale_to_float",
    "fp4_quantize",
    "nvfp4_quantize",
)
_TOP_K = ("top_k_page_table_transform", "top_k_ragged_transform")


def faster_on_blackwell() -> str | None:
    return "FlashInfer's product runs on this GPU's FP4 tensor cores" if cuda_major() >= 10 else None


_LEFT = {"mm_fp4": (faster_on_blackwell,)}
_QUANTIZATION = Alias("nvfp4", _QUANTIZERS, ("SfLayout",), stand_in=True)

# Of the FP4 functions, only the modules that re-export them. Its MXFP4 functions call them where they are defined.
ALIASES = {
    "flashinfer": Alias("nvfp4", (*_QUANTIZERS, "mm_fp4"), ("SfLayout",), left=_LEFT, stand_in=True),
    "flashinfer.fp4_quantization": _QUANTIZATION,
    "flashinfer.quantization": _QUANTIZATION,
    "flashinfer.gemm": Alias("nvfp4", ("mm_fp4",), left=_LEFT, stand_in=True),
    "flashinfer.topk": Alias("indexer", _TOP_K, stand_in=True, re_exported=True),
}
