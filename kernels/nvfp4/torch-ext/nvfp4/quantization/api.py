"""FlashInfer's quantisers, its dequantiser, and its conversion of linear scales."""

from typing import Any

from torch import Tensor

from ..layouts import SfLayout
from .dequantization import DEQUANTIZE, Dequantize
from .interleaving import INTERLEAVE, Interleave
from .op import FP4_QUANTIZE, NVFP4_QUANTIZE, FP4Quantize, NVFP4Quantize
from .recipes import OMITTED, recipe_of


def nvfp4_quantize(
    a: Tensor,
    a_global_sf: Tensor | float,
    sfLayout: SfLayout = SfLayout.layout_128x4,
    do_shuffle: bool = False,
    sf_vec_size: int = 16,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    per_token_activation: bool = False,
    expanded_idx_to_permuted_idx: Tensor | None = None,
    out_scale: Tensor | float | None = None,
    nvfp4_4over6: Any = OMITTED,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, ...]:
    """Round `a` to NVFP4, and return uint8 `(codes, scales)`.

    Args:
        a: [..., K]. A column-major matrix is quantised as its transpose, and the results are transposed back.
            Values in e4m3 are first multiplied by `6 / a_global_sf`, unless `per_token_activation` is set.
        a_global_sf: the global scale, usually `2688 / a.float().abs().max()`: one element, or one for each row.
        sfLayout: how the scales are arranged.
        per_token_activation: give each row the global scale `(1 / a_global_sf) / its largest magnitude`, where
            `a_global_sf` is usually 1 / 2688. Their reciprocals are returned as a third result, float32 [rows].
        out_scale: one element, which multiplies that third result.
        nvfp4_4over6: an `NVFP44Over6Config`, to map a block's largest magnitude to 4 where that errs less than 6.
        enable_pdl, backend, batch_invariant: change nothing. A row's bits never depend on the other rows.
    """
    return NVFP4_QUANTIZE(
        NVFP4Quantize(
            a,
            a_global_sf,
            sfLayout,
            do_shuffle,
            sf_vec_size,
            enable_pdl,
            backend,
            per_token_activation,
            expanded_idx_to_permuted_idx,
            out_scale,
            OMITTED if nvfp4_4over6 is OMITTED else recipe_of(nvfp4_4over6),
            batch_invariant,
        )
    )


def fp4_quantize(
    input: Tensor,
    global_scale: Tensor | float | None = None,
    sf_vec_size: int = 16,
    sf_use_ue8m0: bool = False,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
    is_global_scale_inversed: bool = False,
    enable_pdl: bool | None = None,
    backend: str = "cuda",
    nvfp4_4over6: Any = OMITTED,
    *,
    batch_invariant: bool = False,
) -> tuple[Tensor, ...]:
    """`nvfp4_quantize`, with flags for the layout. With `is_global_scale_inversed`, pass the scale's reciprocal."""
    return FP4_QUANTIZE(
        FP4Quantize(
            input,
            global_scale,
            sf_vec_size,
            sf_use_ue8m0,
            is_sf_swizzled_layout,
            is_sf_8x4_layout,
            is_global_scale_inversed,
            enable_pdl,
            backend,
            OMITTED if nvfp4_4over6 is OMITTED else recipe_of(nvfp4_4over6),
            batch_invariant,
        )
    )


def e2m1_and_ufp8sf_scale_to_float(
    e2m1_tensor: Tensor,
    ufp8_scale_tensor: Tensor,
    global_scale_tensor: Tensor | float | None = None,
    sf_vec_size: int = 16,
    ufp8_type: int = 1,
    is_sf_swizzled_layout: bool = True,
    is_sf_8x4_layout: bool = False,
) -> Tensor:
    """Codes [R, K / 2] and their scales to float32 [R, K].

    `global_scale_tensor` multiplies the values, so it is the reciprocal of the quantiser's global scale. It has one
    element, or one for each row. The result is on the codes' device. If that is the CPU, the current GPU does the work.
    """
    return DEQUANTIZE(
        Dequantize(
            e2m1_tensor,
            ufp8_scale_tensor,
            global_scale_tensor,
            sf_vec_size,
            ufp8_type,
            is_sf_swizzled_layout,
            is_sf_8x4_layout,
        )
    )


def block_scale_interleave(unswizzled_sf: Tensor, *, out: Tensor | None = None) -> Tensor:
    """Linear scales [R, C] to flat uint8 in the 128x4 layout, padded with zeros. Each of [B, R, C] is padded alone.

    `out` is a contiguous tensor to fill and return.
    """
    return INTERLEAVE(Interleave(unswizzled_sf, out))


nvfp4_block_scale_interleave = block_scale_interleave  # FlashInfer has both names
