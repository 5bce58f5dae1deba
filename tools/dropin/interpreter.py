"""Repairs to Triton's interpreter, without which kernels that use bfloat16 or e4m3 silently compute garbage.

Triton 3.6 to 3.9 do arithmetic on bfloat16's raw bits, truncate when narrowing to it, and misconvert e4m3.
They give a comparison the type of its operands, which Triton 3.9 then refuses in a broadcast mask.
Under NumPy 2.4, Triton 3.6 also cannot loop to a bound known only at run time.
"""

import functools
from typing import Any

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

# The types that NumPy lacks: torch's equivalent, and the integer that the interpreter stores them as.
_NARROW = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}


def _widen(x: TensorHandle) -> TensorHandle:
    if x.dtype.scalar not in _NARROW:
        return x
    values = torch.from_numpy(np.array(x.data)).view(_NARROW[x.dtype.scalar][0])
    return TensorHandle(values.float().numpy(), tl.float32)


def _convert(x: TensorHandle, dtype: tl.dtype) -> TensorHandle:
    data, dtype = _widen(x).data, dtype.scalar
    if dtype not in _NARROW:
        return TensorHandle(data.astype(interpreter._get_np_dtype(dtype)), dtype)
    values = torch.from_numpy(data.astype(np.float32))
    if dtype == tl.float8e4nv:
        values = values.clamp(-448, 448)  # GPUs saturate
    narrow, stored = _NARROW[dtype]
    return TensorHandle(values.to(narrow).view(stored).numpy(), dtype)


@functools.cache
def repair() -> None:
    """Patch the interpreter, once per process."""
    dot, binary_op = InterpreterBuilder.create_dot, InterpreterBuilder.binary_op
    patch_tensor = interpreter._patch_lang_tensor

    def widened_binary_op(builder: InterpreterBuilder, a: TensorHandle, b: TensorHandle, op: Any) -> TensorHandle:
        is_bfloat16 = a.dtype.scalar == tl.bfloat16
        result = binary_op(builder, _widen(a), _widen(b), op) if is_bfloat16 else binary_op(builder, a, b, op)
        if result.data.dtype == bool:
            return TensorHandle(result.data, tl.int1)
        return _convert(result, tl.bfloat16) if is_bfloat16 else result

    def bfloat16_constant(_builder: InterpreterBuilder, value: float) -> TensorHandle:
        return _convert(TensorHandle(np.array([value], np.float32), tl.float32), tl.bfloat16)

    def patch_tensor_and_index(tensor: type, scope: Any) -> None:
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    InterpreterBuilder.cast_impl = InterpreterBuilder.create_fp_to_fp = lambda _, x, dtype, *rest: _convert(x, dtype)
    InterpreterBuilder.create_dot = lambda builder, a, b, *rest: dot(builder, _widen(a), _widen(b), *rest)
    InterpreterBuilder.binary_op = widened_binary_op
    InterpreterBuilder.get_bf16 = bfloat16_constant
    interpreter._patch_lang_tensor = patch_tensor_and_index
