"""Checks of the output and the scratch that SGLang's callers allocate."""

import torch

from .._runtime import (
    ANY_FLOAT,
    ANY_INTEGER,
    AnyTensor,
    UnsupportedError,
    UnsupportedTypeError,
    check_integer,
    check_tensor,
    is_tensor,
)
from ..limits import SINK_DTYPES
from .call import Forward
from .gates import _LEAN_BLOCK_M
from .operands import Operands, check_rows

_FLOAT32 = (torch.float32,)
_MOST_SPLITS = 65535  # the extent of a grid's second axis


def check_output(o: AnyTensor, q: AnyTensor, value_size: int) -> None:
    dtypes = _FLOAT32 if q.dtype == torch.float32 else (q.dtype, torch.float32)
    check_tensor("o", o, (*q.shape[:2], value_size), dtypes, q.device, ANY_FLOAT)
    _check_not_expanded("o", o)


def check_buffers(call: Forward, operands: Operands) -> None:
    o, attn_logits, attn_lse, max_kv_splits = call.o, call.attn_logits, call.attn_lse, call.max_kv_splits
    batch, heads, value_size = operands.out_shape
    device = operands.q.device
    check_output(o, operands.q, value_size)
    if call.lse_out is not None:
        check_tensor("lse_out", call.lse_out, (batch, heads), _FLOAT32, device, ANY_FLOAT)
        _check_not_expanded("lse_out", call.lse_out)
    check_rows("num_kv_splits", call.num_kv_splits, batch, (), (torch.int32,), device, ANY_INTEGER)
    check_integer("max_kv_splits", max_kv_splits, least=1)
    if max_kv_splits > _MOST_SPLITS:
        raise ValueError(f"max_kv_splits must be at most {_MOST_SPLITS}, got {max_kv_splits}")

    check_rows("attn_logits", attn_logits, batch, (heads, "splits", value_size), _FLOAT32, device, ANY_FLOAT)
    if attn_logits.shape[2] < max_kv_splits:
        shape = list(attn_logits.shape)
        raise ValueError(f"attn_logits must have room for max_kv_splits = {max_kv_splits} splits, got shape {shape}")
    _check_not_expanded("attn_logits", attn_logits)
    last_offset = 0
    for size, stride in zip((batch, heads, max_kv_splits), attn_logits.stride(), strict=False):
        if stride % value_size and size > 1:
            raise ValueError(
                f"attn_logits must have strides that are multiples of {value_size}, got {attn_logits.stride()}"
            )
        last_offset += (size - 1) * stride

    # attn_lse may have any shape, since it is addressed by attn_logits' offsets.
    dimensions = attn_lse.ndim if is_tensor(attn_lse) else 1
    check_tensor("attn_lse", attn_lse, ("size",) * max(dimensions, 1), _FLOAT32, device, ANY_FLOAT)
    needed = last_offset // value_size + 1
    if not attn_lse.is_contiguous():
        _check_sliced_alike(attn_lse, attn_logits)
    elif batch * heads and attn_lse.numel() < needed:
        raise ValueError(f"attn_lse must hold at least {needed} elements, got shape {list(attn_lse.shape)}")
    if not call.is_grouped and attn_logits.shape[2] != max_kv_splits:
        raise ValueError(f"attn_logits must have max_kv_splits = {max_kv_splits} splits, got {attn_logits.shape[2]}")


def _check_sliced_alike(attn_lse: AnyTensor, attn_logits: AnyTensor) -> None:
    """SGLang slices both to the splits that a batch needs."""
    *shape, value_size = attn_logits.shape
    steps = zip(shape, attn_lse.stride(), attn_logits.stride(), strict=False)
    if list(attn_lse.shape) != shape or any(size > 1 and own * value_size != other for size, own, other in steps):
        got = f"shape {list(attn_lse.shape)} with strides {attn_lse.stride()}"
        raise UnsupportedError(f"attn_lse must be contiguous, or sliced as attn_logits is, got {got}")


def check_gate(call: Forward, operands: Operands) -> None:
    if call.gate is None:
        return
    if call.sinks is not None:
        raise ValueError("gate_sink holds sinks of its own, so sinks must be None, got a tensor")
    (batch, heads, value_size), device = operands.out_shape, operands.q.device
    check_rows("gate_sink[0]", call.gate, batch, (heads * value_size,), SINK_DTYPES, device, ANY_FLOAT)
    check_rows("gate_sink[1]", call.gate_sinks, batch, (heads,), SINK_DTYPES, device, ANY_FLOAT)


def check_lean_scratch(call: Forward, operands: Operands) -> None:
    """SGLang often runs split-K though Lean is asked for, and then takes any scratch. So no refusal here is final."""
    try:
        _check_lean_scratch(call, operands)
    except TypeError as error:
        raise UnsupportedTypeError(str(error)) from None
    except ValueError as error:
        raise UnsupportedError(str(error)) from None


def _check_lean_scratch(call: Forward, operands: Operands) -> None:
    lean_Mp, lean_Lp, lean_Op = call.lean_Mp, call.lean_Lp, call.lean_Op
    if lean_Mp is None or lean_Lp is None or lean_Op is None:
        name = "lean_Mp" if lean_Mp is None else "lean_Lp" if lean_Lp is None else "lean_Op"
        raise TypeError(f"{name} must be a tensor when enable_lean and lean_locks are given, got None")
    device, value_size = operands.q.device, operands.v.shape[2]
    check_rows("lean_Mp", lean_Mp, 1, (_LEAN_BLOCK_M,), _FLOAT32, device)
    programs = lean_Mp.shape[0]
    check_tensor("lean_Lp", lean_Lp, (programs, _LEAN_BLOCK_M), _FLOAT32, device)
    check_tensor("lean_Op", lean_Op, (programs, _LEAN_BLOCK_M, "d_v"), _FLOAT32, device)
    # Layers share the scratch, so it may have been sized for wider values than this layer's.
    if lean_Op.shape[2] < value_size:
        raise ValueError(f"lean_Op must have at least {value_size} channels, got shape {list(lean_Op.shape)}")
    if lean_Op.numel() >= 2**31:
        raise ValueError(f"lean_Op must have fewer than 2**31 elements, got shape {list(lean_Op.shape)}")
    check_tensor("lean_locks", call.lean_locks, (programs,), (torch.int32,), device)
    for name, tensor in (("lean_Mp", lean_Mp), ("lean_Lp", lean_Lp), ("lean_Op", lean_Op)):
        check_contiguous(name, tensor)


def check_contiguous(name: str, tensor: AnyTensor) -> None:
    if not tensor.is_contiguous():
        got = f"shape {list(tensor.shape)} with strides {tensor.stride()}"
        raise UnsupportedError(f"{name} must be contiguous, got {got}")


def _check_not_expanded(name: str, tensor: AnyTensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel():
            raise ValueError(f"{name} is written, so its elements must not share memory, got strides {tensor.stride()}")
