"""What stands for a tensor while a call is planned: its layout, and no memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from .sizes import Size

if TYPE_CHECKING:
    from .plan import Plan

ALIGNMENT = 16

# A tensor where torch traces a call, and an `Operand` where it is planned.
AnyTensor = Any


@dataclass(eq=False)
class Buffer:
    """Memory that each run of a plan is given or allocates."""

    plan: "Plan"
    device: torch.device
    nbytes: Any  # of its whole storage
    field: int | None = None  # its place in the call, if it is given
    address: Any = 0  # likewise
    misalignment: int = 0


def dense_strides(shape: Sequence[Any]) -> tuple[Any, ...]:
    strides = [1] * len(shape)
    for dim in range(len(shape) - 1, 0, -1):
        strides[dim - 1] = strides[dim] * max(shape[dim], 1)
    return tuple(strides)


def _sizes(sizes: tuple[Any, ...]) -> tuple[Any, ...]:
    return tuple(sizes[0]) if len(sizes) == 1 and isinstance(sizes[0], (tuple, list)) else sizes


@dataclass(eq=False, frozen=True)
class Operand:
    """Its methods are a tensor's, so that one check, and one function for the outputs, also serve torch's tracing.

    A view costs a run nothing. A method that copies adds that step to the plan.
    """

    buffer: Buffer
    dtype: torch.dtype
    shape: tuple[Any, ...]
    strides: tuple[Any, ...]
    offset: Any = 0  # in bytes

    def __bool__(self) -> bool:
        raise TypeError("a plan cannot read a tensor's values")

    @property
    def device(self) -> torch.device:
        return self.buffer.device

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def stride(self, dim: int | None = None) -> Any:
        return self.strides if dim is None else self.strides[dim]

    def numel(self) -> Any:
        return math.prod(self.shape)

    def element_size(self) -> int:
        return self.dtype.itemsize

    def is_contiguous(self) -> bool:
        steps = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(stride == dense or size == 1 for size, stride, dense in steps) or self.numel() == 0

    def starts_with(self, other: "Operand") -> bool:
        """Whether the first elements of two given tensors are the same memory."""
        return self.buffer.address + self.offset == other.buffer.address + other.offset

    def as_strided(self, shape: Sequence[Any], strides: Sequence[Any]) -> "Operand":
        return Operand(self.buffer, self.dtype, tuple(shape), tuple(strides), self.offset)

    def detach(self) -> "Operand":
        return self

    def permute(self, *dims: int) -> "Operand":
        return self.as_strided([self.shape[dim] for dim in dims], [self.strides[dim] for dim in dims])

    def transpose(self, first: int, second: int) -> "Operand":
        dims = list(range(self.ndim))
        dims[first], dims[second] = dims[second], dims[first]
        return self.permute(*dims)

    @property
    def mT(self) -> "Operand":
        return self.transpose(-2, -1)

    def __getitem__(self, index: Any) -> "Operand":
        """By integers from 0, slices with no step or negative bound, None and one ellipsis."""
        parts = list(index) if isinstance(index, tuple) else [index]
        gap = next((place for place, part in enumerate(parts) if part is ...), len(parts))
        parts[gap : gap + 1] = [slice(None)] * (self.ndim - sum(part is not None and part is not ... for part in parts))
        steps, kept, skipped = zip(self.shape, self.strides, strict=True), [], 0
        for part in parts:
            size, stride = (1, 0) if part is None else next(steps)
            if part is None:
                kept.append((size, stride))
            elif isinstance(part, slice):
                stop = size if part.stop is None else min(part.stop, size)
                start = 0 if part.start is None else min(part.start, stop)
                assert part.step is None and start >= 0
                kept.append((stop - start, stride))
                skipped += start * stride if start else 0
            else:
                assert 0 <= part < size
                skipped += part * stride
        shape, strides = tuple(size for size, _ in kept), tuple(stride for _, stride in kept)
        return Operand(self.buffer, self.dtype, shape, strides, self.offset + skipped * self.dtype.itemsize)

    def split(self, sizes: Sequence[Any], dim: int) -> tuple["Operand", ...]:
        leading = (slice(None),) * (dim % self.ndim)
        bounds = pairwise(accumulate(sizes, initial=0))
        return tuple(self[(*leading, slice(start, stop))] for start, stop in bounds)

    def view(self, *shape: Any) -> "Operand":
        if shape and isinstance(shape[0], torch.dtype):
            return self._as_dtype(shape[0])
        viewed = self._viewed(_sizes(shape))
        assert viewed is not None, f"strides {self.strides} have no view of shape {shape}"
        return viewed

    def reshape(self, *shape: Any) -> "Operand":
        viewed = self._viewed(_sizes(shape))
        return self.clone().view(*shape) if viewed is None else viewed

    def _as_dtype(self, dtype: torch.dtype) -> "Operand":
        old, new = self.dtype.itemsize, dtype.itemsize
        if old == new:
            return Operand(self.buffer, dtype, self.shape, self.strides, self.offset)
        strides = (*(stride * old // new for stride in self.strides[:-1]), 1)
        return Operand(self.buffer, dtype, (*self.shape[:-1], self.shape[-1] * old // new), strides, self.offset)

    def _viewed(self, shape: tuple[Any, ...]) -> "Operand | None":
        given = [size for size in shape if isinstance(size, Size) or size != -1]
        if len(given) < len(shape):
            rest = self.numel() // math.prod(given)
            shape = tuple(size if isinstance(size, Size) or size != -1 else rest for size in shape)
        if self.is_contiguous():
            return self.as_strided(shape, dense_strides(shape))
        # From the last dimension on, each new one takes its share of a run of evenly spaced elements.
        old = [(size, stride) for size, stride in zip(self.shape, self.strides, strict=True) if size != 1]
        strides, run, step = [], 1, 1
        for size in reversed(shape):
            while run % size:
                more, stride = old.pop()
                if run == 1:
                    step = stride
                elif stride != run * step:
                    return None
                run *= more
            strides.append(step)
            run, step = run // size, step * size
        return self.as_strided(shape, strides[::-1])

    def new_empty(self, *shape: Any, dtype: torch.dtype | None = None) -> "Operand":
        return self.buffer.plan.empty(_sizes(shape), dtype or self.dtype, self.device)

    def new_full(self, shape: Sequence[Any], value: float, dtype: torch.dtype | None = None) -> "Operand":
        filled = self.new_empty(shape, dtype=dtype)
        self.buffer.plan.call(Tensor.fill_, filled, value)
        return filled

    def clone(self) -> "Operand":
        """Unlike a tensor's, always contiguous."""
        return self._copied(self.dtype, self.device)

    def contiguous(self) -> "Operand":
        return self if self.is_contiguous() else self.clone()

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> "Operand":
        """A copy, if one is needed, is contiguous."""
        device, dtype = device or self.device, dtype or self.dtype
        return self if (device, dtype) == (self.device, self.dtype) else self._copied(dtype, device)

    def _copied(self, dtype: torch.dtype, device: torch.device) -> "Operand":
        copy = self.buffer.plan.empty(self.shape, dtype, device)
        self.buffer.plan.call(Tensor.copy_, copy, self)
        return copy


def is_tensor(value: object) -> bool:
    return isinstance(value, (Tensor, Operand))


def is_aligned(x: Operand, dims: int | None = None, to: int = ALIGNMENT) -> bool:
    """Whether it starts on a multiple of `to` bytes, at most 16, and so does each step along its first `dims`.

    By default those are all but the last. A dimension of one has no steps.
    """
    steps = zip(x.shape[: x.ndim - 1 if dims is None else dims], x.strides, strict=False)
    starts_aligned = (x.buffer.misalignment + x.offset) % to == 0
    return starts_aligned and all(stride * x.dtype.itemsize % to == 0 or size <= 1 for size, stride in steps)


def packed(x: Operand) -> Operand:
    """Contiguous and aligned, by a copy if need be. Autograd may hand over any strides and any address."""
    return x if x.is_contiguous() and is_aligned(x, 0) else x.clone()
