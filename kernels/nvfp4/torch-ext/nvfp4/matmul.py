"""FlashInfer's product of two NVFP4 matrices."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_tensor
from .layouts import Matrix, SfLayout
from .operands import (
    HALVES,
    check_block_size,
    check_depth,
    check_dtype,
    check_option,
    checked_codes,
    checked_factors,
    checked_scales,
    with_adjacent_columns,
)
from .product import multiply
from .shared.results import Results

_BACKENDS = ("auto", "cudnn", "cutlass", "cute-dsl", "b12x")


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
    """
    check_block_size("block_size", block_size)
    check_option("use_nvfp4", use_nvfp4, (True,), "MXFP4 is not supported")
    check_option("backend", backend, _BACKENDS, "its shuffled weights are not supported" if backend == "trtllm" else "")
    check_option("out_dtype", out_dtype, HALVES)
    a = checked_codes("a", a, ("M", "K / 2"))
    (rows, pairs), device = a.shape, a.device
    b = checked_codes("b", b, (pairs, "N"), device)
    check_depth("a", 2 * pairs)
    columns, layout = b.shape[1], int(SfLayout.layout_8x4 if use_8x4_sf_layout else SfLayout.layout_128x4)
    a_scales = checked_scales("a_descale", a_descale, rows, 2 * pairs, layout, device)
    b_scales = checked_scales("b_descale", b_descale, columns, 2 * pairs, SfLayout.layout_128x4, device)
    alpha = None if alpha is None else checked_factors("alpha", alpha, device)
    if out is None:
        out = a.new_empty((rows, columns), dtype=out_dtype)
    else:
        check_dtype("out", out, (out_dtype,))
        check_tensor("out", out, (rows, columns), (out_dtype,), device)
        if rows > 1 and out.stride(0) < columns:
            raise ValueError(f"out must not have overlapping rows, got strides {out.stride()}")
        if not torch.compiler.is_compiling():
            torch.autograd.graph.increment_version(out)  # so that autograd notices if it had saved this tensor
    ops.multiply.default(a, a_scales, layout, b.T, b_scales, alpha, out)
    return out


torch.library.define(
    add_op_namespace_prefix("multiply"),
    "(Tensor a, Tensor a_scales, int a_layout, Tensor b, Tensor b_scales, Tensor? alpha, Tensor(a!) out) -> ()",
)


@torch.library.impl(add_op_namespace_prefix("multiply"), "default")
def _multiply(
    a: Tensor, a_scales: Tensor, a_layout: int, b: Tensor, b_scales: Tensor, alpha: Tensor | None, out: Tensor
) -> None:
    x, weights = Matrix(with_adjacent_columns(a), a_scales, a_layout), Matrix(with_adjacent_columns(b), b_scales)
    multiply(x, weights, Results(out, alpha))


@torch.library.register_fake(add_op_namespace_prefix("multiply"))
def _fake_multiply(*arguments: object) -> None:
    return None
