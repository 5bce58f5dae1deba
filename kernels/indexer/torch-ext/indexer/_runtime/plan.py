"""A plan: what one kind of call allocates, launches and returns."""

import functools
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from . import device as devices
from .binaries import specimens_of
from .operand import ALIGNMENT, Buffer, Operand, dense_strides
from .sizes import Guards, Scalar, Size
from .steps import Launch, Options, TorchCall, rebuilt


@dataclass(frozen=True)
class Choice:
    """The path that an operation takes, and why each faster one does not."""

    operation: str
    path: str
    declined: dict[str, str]

    def __str__(self) -> str:
        reasons = "".join(f"; not {path}, since {reason}" for path, reason in self.declined.items())
        return f"{self.operation}: {self.path}{reasons}"


class Plan:
    """It holds layouts only, never a tensor. Its device is that of the call's first tensor."""

    def __init__(self) -> None:
        self.guards = Guards()
        self.described: tuple = ()
        self.given: list[Operand] = []
        self.allocated: list[Operand] = []
        self.steps: list[Launch | TorchCall] = []
        self.choices: list[Choice] = []
        self.path: str | None = None  # of the launches being added
        self.results: Any = None

    def describe(self, call: tuple, growing: Collection[int]) -> Any:
        """The call with an operand for each tensor, and a `Size` or a `Scalar` for whatever may grow.

        The sizes' names are those that `replay` gives its variables.
        """
        fields = list(call)
        for field, value in enumerate(call):
            if isinstance(value, Tensor):
                fields[field] = self._given(field, value, field in growing)
            elif field in growing and type(value) is int:
                fields[field] = Size(value, f"field_{field}", self.guards)
            elif field in growing and type(value) is float:
                fields[field] = Scalar(value, f"field_{field}", self.guards)
        self.described = rebuilt(call, fields)
        return self.described

    def _given(self, field: int, tensor: Tensor, grows: bool) -> Operand:
        shape: tuple[Any, ...] = tuple(tensor.shape)
        strides: tuple[Any, ...] = tensor.stride()
        if grows:
            shape, strides = self._growing(f"size_{field}", shape), self._growing(f"stride_{field}", strides)
        nbytes = Size(tensor.untyped_storage().nbytes(), f"field_{field}.untyped_storage().nbytes()", self.guards)
        address = Size(tensor.data_ptr(), f"given_{field}", self.guards)
        buffer = Buffer(self, tensor.device, nbytes, field, address, address.value % ALIGNMENT)
        self.given.append(Operand(buffer, tensor.dtype, shape, strides))
        return self.given[-1]

    def _growing(self, name: str, sizes: tuple[int, ...]) -> tuple[Size, ...]:
        return tuple(Size(size, f"{name}_{dim}", self.guards, may_be_negative=False) for dim, size in enumerate(sizes))

    @property
    def torch_device(self) -> torch.device:
        return self.given[0].device

    @functools.cached_property
    def device(self) -> devices.Device:
        return devices.describe_device(self.torch_device)

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]

    def empty(
        self, shape: Sequence[Any], dtype: torch.dtype, device: torch.device | None = None, order: Sequence[int] = ()
    ) -> Operand:
        """Memory that lasts for one whole run: an output if it is among the results, and otherwise scratch.

        `order` lists its dimensions from the outermost in memory, if it is not contiguous.
        """
        buffer = Buffer(self, device or self.torch_device, math.prod(shape) * dtype.itemsize)
        order = order or range(len(shape))
        steps = dense_strides([shape[dim] for dim in order])
        strides = tuple(steps[order.index(dim)] for dim in range(len(shape)))
        self.allocated.append(Operand(buffer, dtype, tuple(shape), strides))
        return self.allocated[-1]

    def launch(self, kernel: Any, grid: Sequence[Any], options: Options, /, **arguments: Any) -> None:
        """Add a launch, unless its grid is empty. Every argument of the kernel is given by name."""
        if arguments.keys() != set(kernel.arg_names):
            raise TypeError(f"{kernel.__name__} takes {kernel.arg_names}, got {list(arguments)}")
        if all(grid):
            arguments = {name: arguments[name] for name in kernel.arg_names}
            specimens = {} if devices.INTERPRETED else specimens_of(kernel, arguments, self.device)
            grid = (*grid, 1, 1)[:3]
            self.steps.append(Launch(kernel, grid, options.for_triton(self.device), arguments, specimens, self.path))

    def call(self, function: Callable[..., object], /, *arguments: Any, **keywords: Any) -> None:
        """Add a call of torch, which gets a tensor for each operand and must write its result into one of them."""
        self.steps.append(TorchCall(function, arguments, keywords))
