"""The two quantisers, which differ only in how they spell their options."""

import math
import os
import warnings
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operation, Plan, UnsupportedError, checked_flag
from ..layouts import BLOCK, layout_from_flags, scale_shape
from ..operands import (
    HALVES,
    as_rows,
    check_backend,
    check_block_size,
    check_depth,
    check_dtype,
    check_option,
    checked_factors,
    checked_global_scale,
    factor_tensor,
    require_flag,
)
from .recipes import ALWAYS_SIX, OMITTED
from .records import PATHS, Rounding

_INPUT_DTYPES = (*HALVES, torch.float32, torch.float8_e4m3fn)
_BACKENDS = ("auto", "cuda", "cute-dsl", "cake")
_FOUR_OVER_SIX = "FLASHINFER_NVFP4_4OVER6"


class NVFP4Quantize(NamedTuple):
    x: AnyTensor
    global_scale: Any
    layout: int
    do_shuffle: bool
    sf_vec_size: int
    enable_pdl: bool | None
    backend: str
    per_token_activation: bool
    expanded_idx_to_permuted_idx: AnyTensor | None
    out_scale: Any
    recipe: str
    batch_invariant: bool


class FP4Quantize(NamedTuple):
    x: AnyTensor
    global_scale: Any
    sf_vec_size: int
    sf_use_ue8m0: bool
    is_sf_swizzled_layout: bool
    is_sf_8x4_layout: bool
    is_global_scale_inversed: bool
    enable_pdl: bool | None
    backend: str
    recipe: str
    batch_invariant: bool


class Quantize(NamedTuple):
    """Either call, as the registered op takes it."""

    x: AnyTensor  # [..., K], where uint8 is e4m3
    global_scale: Any
    layout: int
    inverted: bool = False
    per_token: bool = False
    out_scale: Any = None
    recipe: str = ALWAYS_SIX


Quantizer = Callable[[Quantize], Sequence[AnyTensor]]


def _check_hints(call: NVFP4Quantize | FP4Quantize) -> None:
    checked_flag("enable_pdl", call.enable_pdl)
    checked_flag("batch_invariant", call.batch_invariant)
    check_backend(call.backend, _BACKENDS)


def _nvfp4_results(call: NVFP4Quantize, quantizer: Quantizer) -> tuple[AnyTensor, ...]:
    check_option("sfLayout", call.layout, (0, 1, 2))
    require_flag("do_shuffle", call.do_shuffle, False, "the shuffled layout of TensorRT-LLM is not supported")
    if call.expanded_idx_to_permuted_idx is not None:
        given = type(call.expanded_idx_to_permuted_idx).__name__
        raise UnsupportedError(f"expanded_idx_to_permuted_idx must be None, got a {given}: permute the rows of a")
    check_block_size("sf_vec_size", call.sf_vec_size)
    _check_hints(call)
    per_token = checked_flag("per_token_activation", call.per_token_activation)
    if call.out_scale is not None and not per_token:
        raise ValueError(f"out_scale needs per_token_activation=True, got {call.per_token_activation!r}")
    unchecked = Quantize(call.x, call.global_scale, int(call.layout), False, per_token, call.out_scale, call.recipe)
    return _results(unchecked, "a", "a_global_sf", quantizer)


def _fp4_results(call: FP4Quantize, quantizer: Quantizer) -> tuple[AnyTensor, ...]:
    check_block_size("sf_vec_size", call.sf_vec_size)
    require_flag("sf_use_ue8m0", call.sf_use_ue8m0, False, "MXFP4 is not supported")
    _check_hints(call)
    if call.global_scale is None and not call.batch_invariant:  # the one mode in which FlashInfer defines it, as 1
        raise UnsupportedError("global_scale is required for NVFP4, got None")
    global_scale = 1.0 if call.global_scale is None else call.global_scale
    layout = layout_from_flags(call.is_sf_swizzled_layout, call.is_sf_8x4_layout)
    inverted = checked_flag("is_global_scale_inversed", call.is_global_scale_inversed)
    unchecked = Quantize(call.x, global_scale, layout, inverted, recipe=call.recipe)
    return _results(unchecked, "input", "global_scale", quantizer)


def _results(call: Quantize, name: str, scale_name: str, quantizer: Quantizer) -> tuple[AnyTensor, ...]:
    """Check the tensors, and hand them to `quantizer` in row-major form."""
    x = call.x
    check_dtype(name, x, _INPUT_DTYPES)
    if x.ndim == 0:
        raise ValueError(f"{name} must have shape [..., K], got []")
    column_major = x.ndim > 1 and x.stride(-1) != 1 and x.stride(-2) == 1
    x = x.detach().mT if column_major else x.detach()
    check_depth(f"{name}, which is column-major," if column_major else name, x.shape[-1])
    count = 1 if call.per_token else math.prod(x.shape[:-1])
    global_scale = checked_global_scale(scale_name, call.global_scale, x.device, count)
    x = x.view(torch.uint8) if x.dtype == torch.float8_e4m3fn else x
    out_scale = None if call.out_scale is None else checked_factors("out_scale", call.out_scale, x.device)
    checked = Quantize(x, global_scale, call.layout, call.inverted, call.per_token, out_scale, call.recipe)
    codes, scales, *row_scales = quantizer(checked)
    return (codes.mT, scales.mT, *row_scales) if column_major else (codes, scales, *row_scales)


def _outputs(call: Quantize) -> list[AnyTensor]:
    *leading, depth = call.x.shape
    rows = math.prod(leading)
    codes = call.x.new_empty((*leading, depth // 2), dtype=torch.uint8)
    scales = codes.new_empty(scale_shape(rows, depth // BLOCK, call.layout))
    return [codes, scales, codes.new_empty((rows,), dtype=torch.float32)] if call.per_token else [codes, scales]


def quantize(plan: Plan, call: Quantize) -> list[AnyTensor]:
    """Add a checked call to a plan. Returns the codes, the scales and, per token, the rows' scales."""
    codes, scales, *row_scales = outputs = _outputs(call)
    rounding = Rounding(
        as_rows(call.x),
        call.global_scale,
        call.inverted,
        call.layout,
        codes,
        scales,
        row_scales[0] if row_scales else None,
        call.out_scale,
        ALWAYS_SIX if call.recipe == OMITTED else call.recipe,
    )
    PATHS.build(plan, rounding)
    return outputs


def _warn_of_four_over_six() -> None:
    message = f"{_FOUR_OVER_SIX}=1 is not supported: no block is mapped to 4 unless nvfp4_4over6 is passed."
    warnings.warn(message, RuntimeWarning, stacklevel=1)


def _plan(plan: Plan, call: Quantize) -> list[AnyTensor]:
    if call.recipe == OMITTED and os.environ.get(_FOUR_OVER_SIX) == "1":
        plan.call(_warn_of_four_over_six)  # at each call, so that the caller's filters decide how often
    return quantize(plan, call)


def _through_op(call: Quantize) -> Sequence[Tensor]:
    global_scale, out_scale = (factor_tensor(each, call.x.device) for each in (call.global_scale, call.out_scale))
    options = call.layout, call.inverted, call.per_token, out_scale, call.recipe
    outputs = ops.quantize.default(call.x, global_scale, *options)
    return outputs if call.per_token else outputs[:2]


def _three(codes: Tensor, scales: Tensor, row_scales: Tensor | None = None) -> tuple[Tensor, Tensor, Tensor]:
    """`torch.vmap` takes only an op with a fixed number of results."""
    return codes, scales, codes.new_empty(0, dtype=torch.float32) if row_scales is None else row_scales


def _operation(fields: type, results: Callable[[Any, Quantizer], Any], *growing: str) -> Operation:
    operation: Operation = Operation(
        fields,
        lambda plan, call: results(call, partial(_plan, plan)),
        lambda call: results(call, _through_op),
        # Codes have no gradient, so autograd need not see the call.
        differentiate=torch.no_grad()(lambda call: operation.run(call, is_eager=True)),
        growing=growing,
        settings=(_FOUR_OVER_SIX,),
    )
    return operation


NVFP4_QUANTIZE = _operation(NVFP4Quantize, _nvfp4_results, "x", "global_scale", "out_scale")
FP4_QUANTIZE = _operation(FP4Quantize, _fp4_results, "x", "global_scale")
_QUANTIZE = Operation(Quantize, _plan, growing=("x", "global_scale"), settings=(_FOUR_OVER_SIX,))

torch.library.define(
    add_op_namespace_prefix("quantize"),
    "(Tensor x, Tensor global_scale, int layout, bool inverted, bool per_token, Tensor? out_scale, str recipe)"
    " -> (Tensor, Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("quantize"))
def _fake_quantize(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _three(*_outputs(Quantize(*arguments)))


@torch.library.impl(add_op_namespace_prefix("quantize"), "default")
def _quantize(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    return _three(*_QUANTIZE.run(Quantize(*arguments)))
