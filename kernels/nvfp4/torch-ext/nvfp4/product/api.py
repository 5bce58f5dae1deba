"""FlashInfer's product of two NVFP4 matrices, and a linear layer's product."""

import torch
from torch import Tensor

from .linear import LINEAR, Linear
from .matmul import MATMUL, Matmul


def mm_fp4(
    a: Tensor,
    b: Tensor,
    a_descale: Tensor,
    b_descale: Tensor,
    alpha: Tensor | float | None = None,
    out_dtype: torch.dtype = torch.bfloat16,
    out: Tensor | None = None,
    block_size: int = 16,
    use_8x4_sf_layout: bool = False,
    backend: str = "auto",
    use_nvfp4: bool = True,
    enable_pdl: bool = True,
    *,
    skip_check: bool = False,
    batch_invariant: bool = False,
) -> Tensor:
    """`alpha * (codes_a * scales_a) @ (codes_b * scales_b)`, summed in float32 and rounded once.

    Args:
        a: codes [M, K / 2].
        b: codes [K / 2, N], the transposed view of the weights' [N, K / 2].
        a_descale: a's block scales, in the 128x4 layout or, with `use_8x4_sf_layout`, the 8x4 one.
        b_descale: the weights' block scales in the 128x4 layout, or their transposed view.
        alpha: one element, usually `1 / (global_scale_a * global_scale_b)`. None is 1.
        out_dtype: bfloat16 or float16.
        out: [M, N] to fill and return.
        backend, enable_pdl, skip_check: hints that change nothing, but that "trtllm" is refused.
        batch_invariant: make a row's bits independent of the other rows, by one tile for every M and no splits of K.
    """
    call = Matmul(
        a,
        b,
        a_descale,
        b_descale,
        alpha,
        out_dtype,
        out,
        block_size,
        use_8x4_sf_layout,
        backend,
        use_nvfp4,
        enable_pdl,
        skip_check,
        batch_invariant,
    )
    product = MATMUL(call)
    if out is not None and not torch.compiler.is_compiling():
        torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved this tensor
    return product


def linear_fp4(
    x: Tensor,
    codes: Tensor,
    scales: Tensor,
    alpha: Tensor | float | None = None,
    bias: Tensor | None = None,
    input_global_scale: Tensor | float | None = None,
) -> Tensor:
    """`alpha * x @ (codes * scales).T + bias`, summed in float32 and rounded once. `x` and `bias` get gradients.

    Args:
        x: bfloat16, float16 or float32 [..., K]. Float32 keeps all its bits, for three times the arithmetic.
        codes: the weights' codes [N, K / 2].
        scales: their block scales, in the 128x4 layout.
        alpha: the reciprocal of their global scale: one element, or N. None is 1.
        bias: [N], in a 16-bit type or float32.
        input_global_scale: if given, `x` is first quantised with it, and `alpha` must include its reciprocal too.
            The gradient then passes straight through the rounding.

    Returns:
        [..., N] in x's dtype.
    """
    return LINEAR(Linear(x, codes, scales, alpha, bias, input_global_scale, False))
