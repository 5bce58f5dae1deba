"""Checks of the output and the scratch that SGLang's callers allocate."""

import torch

from .._runtime import AnyTensor, check_integer, check_tensor, is_tensor
from .call import Forward
from .gates import _LEAN_BLOCK_M
from .operands import Operands, check_rows

_FLOAT32 = (torch.float32,)
_MOST_SPLITS = 65535  # the extent of a grid's second axis


def check_buffers(call: Forward, operands: Operands) -> None:
    o, attn_logits, attn_lse, max_kv_splits = call.o, call.attn_logits, call.attn_lse, call.max_kv_splits
    batch, heads, value_size = operands.out_shape
    dtype, device = operands.q.dtype, operands.q.device
    check_tensor("o", o, operands.out_shape, _FLOAT32 if dtype == torch.float32 else (dtype, torch.float32), device)
    _check_not_expanded("o", o)
    check_rows("num_kv_splits", call.num_kv_splits, batch, (), (torch.int32,), device)
    check_integer("max_kv_splits", max_kv_splits, least=1)
    if max_kv_splits > _MOST_SPLITS:
        raise ValueError(f"max_kv_splits must be at most {_MOST_SPLITS}, got {max_kv_splits}")

    check_rows("attn_logits", attn_logits, batch, (heads, "splits", value_size), _FLOAT32, device)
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
    check_tensor("attn_lse", attn_lse, ("size",) * max(dimensions, 1), _FLOAT32, device)
    _check_contiguous("attn_lse", attn_lse)
    needed = last_offset // value_size + 1
    if batch * heads and attn_lse.numel() < needed:
        raise ValueError(f"attn_lse must hold at least {needed} elements, got shape {list(attn_lse.shape)}")
    if not call.is_grouped and attn_logits.shape[2] != max_kv_splits:
        raise ValueError(f"attn_logits must have max_kv_splits = {max_kv_splits} splits, got {attn_logits.shape[2]}")


def check_lean_scratch(call: Forward, operands: Operands) -> None:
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
        _check_contiguous(name, tensor)


def _check_contiguous(name: str, tensor: AnyTensor) -> None:
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got shape {list(tensor.shape)} with strides {tensor.stride()}")


def _check_not_expanded(name: str, tensor: AnyTensor) -> None:
    for size, stride in zip(tensor.shape, tensor.stride(), strict=True):
        if stride == 0 and size > 1 and tensor.numel():
            raise ValueError(f"{name} is written, so its elements must not share memory, got strides {tensor.stride()}")
