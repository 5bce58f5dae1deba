"""From a planned launch to Triton's binary for it.

Triton compiles a binary for each *class* of arguments: whether an integer is 1, a multiple of 16 or wider than 32 bits,
and whether a pointer is aligned. It is shown one specimen of each argument's class, and needs no memory.
"""

import ast
import threading
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import torch
import triton
from triton.runtime.jit import JITCallable

from .device import Device
from .operand import Operand, is_aligned
from .sizes import Scalar, Size
from .steps import Descriptor, Launch, Unspecialised, rebuilt

_PLAIN_INTEGER = 3
_KERNEL_PACKAGE = __name__.partition(".")[0]
_preparing = threading.Lock()


@dataclass(frozen=True)
class Pointer:
    """As much of a tensor as Triton reads."""

    dtype: torch.dtype
    address: int = 0
    is_small: bool = True  # AMD's buffer instructions reach 2 GiB

    def data_ptr(self) -> int:
        return self.address

    def ptr_range(self) -> int:
        return 0 if self.is_small else 2**31


def specimens_of(kernel: Any, arguments: dict[str, Any], device: Device) -> dict[str, Any]:
    """Finding a growing size's class also guards the plan by it. `do_not_specialize` reaches a record's integers."""
    specimens = {}
    for parameter in kernel.params:
        value = arguments[parameter.name]
        if parameter.is_constexpr:
            specimens[parameter.name] = _constant(value)
        else:
            specimens[parameter.name] = _specimen(value, device, not parameter.do_not_specialize)
    return specimens


def _constant(value: Any) -> Any:
    if isinstance(value, tuple):
        return rebuilt(value, map(_constant, value))
    if isinstance(value, JITCallable):
        with _preparing:
            hash_callees_first(value)
    return int(value) if isinstance(value, Size) else value


def _specimen(value: Any, device: Device, integers: bool, pointers: bool = True) -> Any:
    """`integers` and `pointers` say whether those are specialised."""
    if isinstance(value, Unspecialised):
        return _specimen(value.value, device, False, False)
    if isinstance(value, tuple):
        return rebuilt(value, [_specimen(field, device, integers, pointers) for field in value])
    if isinstance(value, Operand):
        address = 0 if pointers and is_aligned(value, 0) else 1
        return Pointer(value.dtype, address, device.backend != "hip" or value.buffer.nbytes < 2**31)
    if isinstance(value, Descriptor):
        rank = value.operand.ndim
        return tensor_descriptor(value, 0, (16,) * rank, (16,) * (rank - 1) + (1,))
    if isinstance(value, (int, Size)) and not isinstance(value, bool):
        # First, so that a unit stride needs no other guard.
        if integers and value == 1:
            return 1
        width = 0 if value < 2**31 and value >= -(2**31) else 2**32
        return width + (16 if integers and value % 16 == 0 else _PLAIN_INTEGER)
    return 1.0 if isinstance(value, (float, Scalar)) else value


def tensor_descriptor(descriptor: Descriptor, address: int, shape: tuple[int, ...], strides: tuple[int, ...]) -> Any:
    from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

    base = Pointer(descriptor.operand.dtype, address)
    return TensorDescriptor(base, list(shape), list(strides), list(descriptor.block_shape), descriptor.layout)


def compiled(launch: Launch) -> Any:
    """For the current device. Triton keeps it, in memory and on disk. Several threads may compile at once."""
    with _preparing:
        hash_callees_first(launch.kernel)
        # Two threads would each make this cache, and one's binary would be lost with its own.
        launch.kernel.device_caches[triton.runtime.driver.active.get_current_device()]
    return launch.kernel.warmup(grid=(1,), **launch.specimens, **launch.options)


def hash_callees_first(function: Any, callers: tuple[int, ...] = ()) -> None:
    """Make the function's key in Triton's disk cache the same in every process.

    Triton's key lists the constants of just those callees that it happened to hash earlier, and orders equal names by
    memory address. A callee's own key already covers its constants, so here each is hashed first, and then lists none.
    """
    if function.hash is not None or id(function) in callers:
        return
    nodes = list(ast.walk(function.parse()))
    named = [function.fn.__globals__.get(node.id) for node in nodes if isinstance(node, ast.Name)]
    modules = {value for value in named if isinstance(value, ModuleType) and not value.__name__.endswith("language")}
    named += [vars(module).get(node.attr) for module in modules for node in nodes if isinstance(node, ast.Attribute)]
    for callee in named:
        if isinstance(callee, JITCallable):
            hash_callees_first(callee, (*callers, id(function)))
    hash(function)
    if function.fn.__module__.partition(".")[0] == _KERNEL_PACKAGE:
        function.used_global_vals = {}
