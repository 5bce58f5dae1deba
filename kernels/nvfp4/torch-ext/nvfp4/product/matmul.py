"""`mm_fp4`: two NVFP4 matrices."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan, UnsupportedError, check_tensor, checked_flag, is_tensor
from ..layouts import Matrix, SfLayout
from ..operands import (
    HALVES,
    check_backend,
    check_block_size,
    check_depth,
    check_dtype,
    check_option,
    checked_codes,
    checked_factors,
    checked_scales,
    factor_tensor,
    require_flag,
    with_adjacent_columns,
)
from .op import TENSOR_CORES, multiply
from .results import Results

_BACKENDS = ("auto", "cudnn", "cutlass", "cute-dsl", "cutedsl_low_latency", "b12x", "cake")


class Matmul(NamedTuple):
    a: AnyTensor
    b: AnyTensor
    a_scales: AnyTensor
    b_scales: AnyTensor
    alpha: Any
    out_dtype: torch.dtype
    out: AnyTensor | None
    block_size: int
    use_8x4_sf_layout: bool
    backend: str
    use_nvfp4: bool
    enable_pdl: bool
    skip_check: bool
    batch_invariant: bool


class _Checked(NamedTuple):
    a: AnyTensor
    a_scales: AnyTensor
    a_layout: int
    weights: AnyTensor
    weight_scales: AnyTensor
    alpha: Any
    out: AnyTensor
    is_invariant: bool


def _checked(call: Matmul) -> _Checked:
    backend, out_dtype, out = call.backend, call.out_dtype, call.out
    check_block_size("block_size", call.block_size)
    checked_flag("enable_pdl", call.enable_pdl)
    checked_flag("skip_check", call.skip_check)
    require_flag("use_nvfp4", call.use_nvfp4, True, "MXFP4 is not supported")
    check_backend(backend, _BACKENDS, "its shuffled weights are not supported" if backend == "trtllm" else "")
    check_option("out_dtype", out_dtype, HALVES)
    is_8x4 = checked_flag("use_8x4_sf_layout", call.use_8x4_sf_layout)
    layout = int(SfLayout.layout_8x4 if is_8x4 else SfLayout.layout_128x4)
    a = checked_codes("a", call.a, ("M", "K / 2"))
    (rows, pairs), device = a.shape, a.device
    b = checked_codes("b", call.b, (pairs, "N"), device)
    check_depth("a", 2 * pairs)
    columns = b.shape[1]
    a_scales = checked_scales("a_descale", call.a_scales, rows, 2 * pairs, layout, device)
    b_scales = checked_scales("b_descale", call.b_scales, columns, 2 * pairs, SfLayout.layout_128x4, device)
    if is_tensor(call.alpha) and call.alpha.numel() != 1 and call.alpha.numel() == rows:
        raise UnsupportedError(f"alpha must have one element, got one for each row, in shape {list(call.alpha.shape)}")
    alpha = None if call.alpha is None else checked_factors("alpha", call.alpha, device)
    if out is None:
        out = a.new_empty((rows, columns), dtype=out_dtype)
    else:
        check_dtype("out", out, (out_dtype,))
        check_tensor("out", out, (rows, columns), (out_dtype,), device)
        if rows > 1 and out.stride(0) < columns:
            raise ValueError(f"out must not have overlapping rows, got strides {out.stride()}")
    return _Checked(
        a, a_scales, layout, b.mT, b_scales, alpha, out, checked_flag("batch_invariant", call.batch_invariant)
    )


def _plan(plan: Plan, call: _Checked) -> Operand:
    x = Matrix(with_adjacent_columns(call.a), call.a_scales, call.a_layout)
    weights = Matrix(with_adjacent_columns(call.weights), call.weight_scales)
    multiply(plan, x, weights, Results(call.out, call.alpha), call.is_invariant)
    return call.out


def _trace(call: Matmul) -> Tensor:
    *operands, alpha, out, is_invariant = _checked(call)
    ops.multiply.default(*operands, factor_tensor(alpha, out.device), out, is_invariant)
    return out


_GROWING = ("a", "a_scales", "alpha", "out")
MATMUL = Operation(
    Matmul, lambda plan, call: _plan(plan, _checked(call)), _trace, growing=_GROWING, settings=(TENSOR_CORES,)
)
_MATMUL_CHECKED = Operation(_Checked, _plan, growing=_GROWING, settings=(TENSOR_CORES,))

torch.library.define(
    add_op_namespace_prefix("multiply"),
    "(Tensor a, Tensor a_scales, int a_layout, Tensor b, Tensor b_scales, Tensor? alpha, Tensor(a!) out,"
    " bool is_invariant) -> ()",
)


@torch.library.impl(add_op_namespace_prefix("multiply"), "default")
def _multiply(*arguments: Any) -> None:
    _MATMUL_CHECKED.run(_Checked(*arguments))


@torch.library.register_fake(add_op_namespace_prefix("multiply"))
def _fake_multiply(*arguments: object) -> None:
    return None
