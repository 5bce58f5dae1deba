"""NVFP4 quantisation and exact matrix products, on GPUs with and without FP4 tensor cores."""

from . import reference, row_split
from ._ops import ops
from ._runtime import explain, warm_up
from .layouts import SfLayout
from .modules import NVFP4Linear
from .moe.api import experts_fp4
from .moe.module import NVFP4Experts
from .packed import PackedWeight, gemm, pack, swizzled_sf_shape
from .product.api import linear_fp4, mm_fp4
from .quantization.api import (
    block_scale_interleave,
    e2m1_and_ufp8sf_scale_to_float,
    fp4_quantize,
    nvfp4_block_scale_interleave,
    nvfp4_quantize,
)
from .quantization.recipes import NVFP44Over6Config
from .row_split import _mm_fp4, _mm_fp4_chunked, _mm_fp4_row_chunks, _mm_fp4_row_split, _register_ops_once
from .sharing import share_input

__all__ = [
    "NVFP4Experts",
    "NVFP4Linear",
    "NVFP44Over6Config",
    "PackedWeight",
    "SfLayout",
    "_mm_fp4",
    "_mm_fp4_chunked",
    "_mm_fp4_row_chunks",
    "_mm_fp4_row_split",
    "_register_ops_once",
    "block_scale_interleave",
    "e2m1_and_ufp8sf_scale_to_float",
    "experts_fp4",
    "explain",
    "fp4_quantize",
    "gemm",
    "linear_fp4",
    "mm_fp4",
    "nvfp4_block_scale_interleave",
    "nvfp4_quantize",
    "ops",
    "pack",
    "reference",
    "row_split",
    "share_input",
    "swizzled_sf_shape",
    "warm_up",
]
