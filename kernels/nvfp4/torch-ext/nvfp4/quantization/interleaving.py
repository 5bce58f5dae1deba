"""Linear scales to the 128x4 layout."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan, check_tensor
from ..layouts import SfLayout, scale_shape
from ..operands import SCALE_DTYPES, as_bytes, check_dtype
from .records import PATHS, Tiling


class Interleave(NamedTuple):
    scales: AnyTensor
    out: AnyTensor = None


def _checked(call: Interleave) -> AnyTensor:
    """Bytes [matrices, rows, blocks]."""
    check_dtype("unswizzled_sf", call.scales, SCALE_DTYPES, lacking=(torch.bfloat16,))
    if call.scales.ndim not in (2, 3):
        raise ValueError(f"unswizzled_sf must have shape [R, C] or [B, R, C], got {list(call.scales.shape)}")
    linear = as_bytes(call.scales)
    linear = linear if linear.ndim == 3 else linear[None]
    if call.out is not None:
        check_dtype("out", call.out, (torch.uint8,))
        check_tensor("out", call.out, (_tiled_size(linear),), (torch.uint8,), linear.device)
    return linear


def _tiled_size(linear: AnyTensor) -> int:
    matrices, rows, blocks = linear.shape
    padded_rows, width = scale_shape(rows, blocks, SfLayout.layout_128x4)
    return matrices * padded_rows * width


def _output(linear: AnyTensor) -> AnyTensor:
    return linear.new_empty((_tiled_size(linear),))


def _plan(plan: Plan, call: Interleave) -> Operand:
    linear = _checked(call)
    tiled = _output(linear) if call.out is None else call.out
    PATHS.build(plan, Tiling(linear.contiguous(), tiled))
    return tiled


def _trace(call: Interleave) -> Tensor:
    tiled = ops.interleave.default(_checked(call))
    return tiled if call.out is None else call.out.copy_(tiled)


INTERLEAVE = Operation(Interleave, _plan, _trace, growing=("scales", "out"))

torch.library.define(add_op_namespace_prefix("interleave"), "(Tensor linear) -> Tensor")
torch.library.register_fake(add_op_namespace_prefix("interleave"), _output)


@torch.library.impl(add_op_namespace_prefix("interleave"), "default")
def _interleave(linear: Tensor) -> Tensor:
    return INTERLEAVE.run(Interleave(linear))
