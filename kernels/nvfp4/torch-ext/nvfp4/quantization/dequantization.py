"""The dequantiser."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import INTERPRETED, AnyTensor, Operand, Operation, Plan
from ..layouts import Matrix, layout_from_flags
from ..operands import (
    check_block_size,
    check_depth,
    check_option,
    checked_codes,
    checked_factors,
    checked_scales,
    factor_tensor,
    with_adjacent_columns,
)
from .records import PATHS, Decoding


class Dequantize(NamedTuple):
    codes: AnyTensor
    scales: AnyTensor
    factors: Any
    sf_vec_size: int
    ufp8_type: int
    is_sf_swizzled_layout: bool
    is_sf_8x4_layout: bool


class _Checked(NamedTuple):
    codes: AnyTensor
    scales: AnyTensor
    factors: Any
    layout: int
    dtype: torch.dtype


def _checked(call: Dequantize) -> _Checked:
    check_block_size("sf_vec_size", call.sf_vec_size)
    check_option("ufp8_type", call.ufp8_type, (1,), "only e4m3 scales are supported", lacking=(0,))
    layout = layout_from_flags(call.is_sf_swizzled_layout, call.is_sf_8x4_layout)
    codes = checked_codes("e2m1_tensor", call.codes, ("R", "K / 2"))
    rows, depth, device = codes.shape[0], 2 * codes.shape[1], codes.device
    check_depth("e2m1_tensor", depth)
    scales = checked_scales("ufp8_scale_tensor", call.scales, rows, depth, layout, device)
    factors = None if call.factors is None else checked_factors("global_scale_tensor", call.factors, device, rows)
    return _Checked(codes, scales, factors, layout, torch.float32)


def _output(call: _Checked) -> AnyTensor:
    return call.codes.new_empty((call.codes.shape[0], 2 * call.codes.shape[1]), dtype=call.dtype)


def _plan(plan: Plan, call: _Checked) -> Operand:
    out = _output(call)
    PATHS.build(plan, Decoding(Matrix(with_adjacent_columns(call.codes), call.scales, call.layout), call.factors, out))
    return out


def _trace(call: Dequantize) -> Tensor:
    """No plan takes tensors on the CPU, so they too come here. FlashInfer's function is one for the CPU."""
    codes, scales = call.codes, call.scales
    if not INTERPRETED and isinstance(codes, Tensor) and isinstance(scales, Tensor) and torch.cuda.is_available():
        if codes.is_cpu and not scales.is_meta:
            return _trace(call._replace(codes=codes.cuda(), scales=scales.cuda())).cpu()
        if codes.is_cuda and scales.is_cpu:
            return _trace(call._replace(scales=scales.to(codes.device)))
    codes, scales, factors, layout, dtype = _checked(call)
    return ops.dequantize.default(codes, scales, factor_tensor(factors, codes.device), layout, dtype)


_GROWING = ("codes", "scales", "factors")
DEQUANTIZE = Operation(Dequantize, lambda plan, call: _plan(plan, _checked(call)), _trace, growing=_GROWING)
_DEQUANTIZE_CHECKED = Operation(_Checked, _plan, growing=_GROWING)

torch.library.define(
    add_op_namespace_prefix("dequantize"),
    "(Tensor codes, Tensor scales, Tensor? factors, int layout, ScalarType dtype) -> Tensor",
)


@torch.library.register_fake(add_op_namespace_prefix("dequantize"))
def _fake_dequantize(*arguments: Any) -> Tensor:
    return _output(_Checked(*arguments))


@torch.library.impl(add_op_namespace_prefix("dequantize"), "default")
def _dequantize(*arguments: Any) -> Tensor:
    return _DEQUANTIZE_CHECKED.run(_Checked(*arguments))
