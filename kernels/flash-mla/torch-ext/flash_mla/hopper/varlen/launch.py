"""Which calls the Hopper kernels of variable-length attention take, and their launches."""

from typing import Any

from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from ..._runtime import Device
from ...shared.sequences import STATISTICS_BLOCK, Call
from ..launch import is_aligned
from . import forward
from .key_gradients import STATISTICS, differentiate_keys
from .query_gradient import differentiate_queries
from .rings import LEAD, OWN, ROWS, TAIL

_LAYOUT = gl.NVMMASharedLayout(128, 16, rank=4)
# Three warpgroups share 504 registers a thread, and the loader needs 24.
_OPTIONS = {"num_warps": 4, "maxnreg": 168, "enable_fp_fusion": True}


def can_attend(call: Call) -> bool:
    """A descriptor cannot be empty or broadcast, and the statistics' coordinate has 32 bits."""
    q, _k, v = tensors = call[:3]
    statistics = 2 * q.shape[1] * call.count_tiles(q, STATISTICS_BLOCK.value) * STATISTICS_BLOCK.value
    if q.shape[2] not in (128, 192) or v.shape[2] != 128 or statistics >= 2**31:
        return False
    return all(x.numel() > 0 and is_aligned(x, 2) and 0 not in _strides(x) for x in tensors)


def _strides(x: Tensor) -> list[int]:
    """Of tokens and heads. An axis of one element may have any stride, which a descriptor might refuse."""
    return [x.stride(dim) if x.shape[dim] > 1 else x.shape[2] for dim in (0, 1)]


def _describe(x: Tensor, rows: int, width: int = LEAD.value) -> TensorDescriptor:
    (tokens, heads, dim), (token_stride, head_stride) = x.shape, _strides(x)
    strides = [head_stride, token_stride, token_stride, 1]
    # An empty last sequence starts at `tokens`, but has no tile to load.
    return TensorDescriptor(x, [heads, tokens, tokens, dim], strides, [1, 1, rows, width], _LAYOUT)


def _operands(call: Call, query_rows: int, key_rows: int) -> list[Any]:
    operands = []
    for x, rows in (call.q, query_rows), (call.k, key_rows):
        operands += [_describe(x, rows), _describe(x, rows, TAIL.value) if x.shape[2] > LEAD.value else None]
    return [*operands, _describe(call.v, key_rows)]


def attend(call: Call, out: Tensor, lse: Tensor, device: Device) -> None:
    grid, arguments = call.spread(call.q, OWN.value)
    operands = _operands(call, ROWS.value, forward.STEP.value)
    forward.attend_queries[grid](*arguments, *operands, call.scale, out, lse, **_OPTIONS)


def choose_steps(head_dim: int) -> tuple[int, int]:
    """How many keys dq's kernel takes at a time, and how many queries dk's does: the most that registers allow."""
    return (128, 64) if head_dim == 128 else (64, 32)


def differentiate(
    call: Call, grad: Tensor, statistics: Tensor, dq: Tensor, dk: Tensor, dv: Tensor, device: Device
) -> None:
    keys, queries = choose_steps(call.q.shape[2])
    grid, arguments = call.spread(call.q, OWN.value)
    operands = [*_operands(call, ROWS.value, keys), _describe(grad, ROWS.value)]
    differentiate_queries[grid](*arguments, *operands, call.scale, statistics, dq, **_OPTIONS)

    grid, arguments = call.spread(call.k, OWN.value)
    operands = [*_operands(call, queries, ROWS.value), _describe(grad, queries)]
    described = TensorDescriptor.from_tensor(statistics.view(-1), [queries], STATISTICS.value)
    differentiate_keys[grid](*arguments, *operands, call.scale, described, dk, dv, **_OPTIONS)
