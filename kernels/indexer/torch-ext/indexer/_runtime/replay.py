"""Turns a plan into one straight Python function, so that a run decides nothing and walks no structure.

    def run(call, is_eager):
        field_0, field_1, field_2, = call
        if not (field_2 is None and c3(field_0, field_1)): return MISS
        given_0 = field_0.data_ptr()
        given_1 = field_1.data_ptr()
        size_1_0, size_1_1, = field_1.shape
        if not (not (given_0 | given_1) % 16 and size_1_0 != 0): return MISS
        ...
        fresh_0_tensor = empty(c4, c5, c6)
        fresh_0 = fresh_0_tensor.data_ptr()
        c7(c8, c9, c10, stream, ..., (given_0, c11), given_1, size_1_0, fresh_0)
        return fresh_0_tensor

Constants are passed in, so that plans for other shapes have the same text, which Python then compiles only once.
"""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import triton
from torch import Tensor

from . import recognition
from .device import INTERPRETED
from .launch import WATCHERS, interpret, launcher_of, show
from .operand import Buffer, Operand
from .plan import Plan
from .sizes import Scalar, Size, cdiv, expression, known
from .steps import Descriptor, Launch, TorchCall, Unspecialised

# What a run gives, with nothing done, for a call of another kind, and for an eager one that needs gradients.
MISS, NEEDS_GRADIENTS = object(), object()

Run = Callable[[tuple, bool], Any]

PLAIN_TENSORS = (Tensor, torch.nn.Parameter)

# Scratch that only kernels touch shares one allocation, unless a memory checker is to see each part's bounds.
POOLS_SCRATCH = True
_POOL_ALIGNMENT = 256


def runner(plan: Plan, call: tuple) -> Run:
    """`run(call, is_eager)`, for calls like the one planned. A call is eager unless a registered op makes it."""
    writer = _Writer(plan, by_address=not INTERPRETED)
    with torch.cuda.device(_index(plan)):
        return writer.function(call, plan.steps, _allocator(plan, torch.empty_strided))


def zeroed_results(plan: Plan, call: tuple) -> Run:
    """Like a run, but it takes no step."""
    return _Writer(plan, by_address=False).function(call, [], _allocator(plan, _zeros_strided))


def _index(plan: Plan) -> int:
    return plan.torch_device.index if plan.torch_device.type == "cuda" else -1


def _allocator(plan: Plan, allocate: Callable[..., Tensor]) -> Callable[..., Tensor]:
    device = plan.torch_device
    return lambda shape, strides, dtype: allocate(shape, strides, dtype=dtype, device=device)


def _zeros_strided(*layout: Any, **options: Any) -> Tensor:
    tensor = torch.empty_strided(*layout, **options)
    tensor.untyped_storage().fill_(0)  # type: ignore[attr-defined]
    return tensor


def _view(tensor: Tensor, offset: int, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...]) -> Tensor:
    first = (tensor.storage_offset() * tensor.element_size() + offset) // dtype.itemsize
    if dtype == tensor.dtype:
        return tensor.as_strided(shape, strides, first)
    return tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), first, shape, strides)


def _on_device(index: int, run: Run, call: tuple) -> Any:
    with torch.cuda.device(index):
        return run(call, False)


@functools.lru_cache(1024)
def _factory(source: str) -> Callable[..., Run]:
    scope = {"MISS": MISS, "NEEDS_GRADIENTS": NEEDS_GRADIENTS, "WATCHERS": WATCHERS}
    scope |= {"show": show, "view": _view, "on_device": _on_device, "is_grad_enabled": torch.is_grad_enabled}
    exec(compile(source, "<plan>", "exec"), scope)
    return scope["bind"]  # type: ignore[return-value]


def _computing_once(source: str, expressions: set[str]) -> str:
    """Name each repeated expression where it first stands, which in straight code is where it first runs."""
    for number, text in enumerate(sorted(expressions, key=lambda text: (-len(text), text))):
        before, _, after = source.partition(text)
        if text in after:
            source = f"{before}(n{number} := {text}){after.replace(text, f'n{number}')}"
    return source


class _Writer:
    def __init__(self, plan: Plan, by_address: bool) -> None:
        self.plan, self.by_address = plan, by_address
        self.constants: list[Any] = []
        self.names = {operand.buffer: f"given_{operand.buffer.field}" for operand in plan.given}
        self.names |= {operand.buffer: f"fresh_{number}" for number, operand in enumerate(plan.allocated)}
        # The buffers that a run has as tensors, with those tensors' layouts.
        self.tensors: dict[Buffer, Operand] = {operand.buffer: operand for operand in plan.given}
        self.addressed: set[Buffer] = set()

    def function(self, call: tuple, steps: list[Launch | TorchCall], allocate: Callable[..., Tensor]) -> Run:
        results = self.value(self.plan.results)
        body = [self.launch(step) if isinstance(step, Launch) else self.torch_call(step) for step in steps]
        body = [*self.opening(steps, allocate), *self.allocations(), *body, f"return {results}"]
        # Last, since writing the rest may have added guards.
        body.insert(0, f"if not ({' and '.join(recognition.guards(self.plan))}): return MISS")
        lines = [*self.recognition(call), *self.unpacking("\n".join(body)), *body]
        text = _computing_once("\n  ".join(lines), self.plan.guards.computed)
        names = ", ".join(f"c{number}" for number in range(len(self.constants)))
        source = f"def bind({names}):\n def run(call, is_eager):\n  {text}\n return run"
        return _factory(source)(*self.constants)

    def recognition(self, call: tuple) -> Iterator[str]:
        yield "".join(f"field_{field}, " for field in range(len(call))) + "= call"
        yield f"if not ({' and '.join(recognition.conditions(self.plan, call, self.constant))}): return MISS"
        tensors = [value for value in call if isinstance(value, Tensor)]
        if any(type(tensor) not in PLAIN_TENSORS for tensor in tensors):
            yield "if is_eager: return MISS"
        if any(tensor.requires_grad for tensor in tensors):
            yield "if is_eager and is_grad_enabled(): return NEEDS_GRADIENTS"

    def unpacking(self, body: str) -> Iterator[str]:
        for operand in self.plan.given:
            field = operand.buffer.field
            yield f"given_{field} = field_{field}.data_ptr()"
            for prefix, source in ((f"size_{field}_", "shape"), (f"stride_{field}_", "stride()")):
                if prefix in body:
                    yield "".join(f"{prefix}{dim}, " for dim in range(operand.ndim)) + f"= field_{field}.{source}"

    def opening(self, steps: list[Launch | TorchCall], allocate: Callable[..., Tensor]) -> Iterator[str]:
        empty = self.constant(allocate)
        if self.by_address:
            driver, index = triton.runtime.driver.active, _index(self.plan)
            if index >= 0:
                yield f"if {self.constant(torch._C._cuda_getDevice)}() != {index}:"
                yield f" return on_device({index}, run, call)"
                # Inductor's allocator skips the dispatcher, and with it the filling that deterministic mode promises.
                quick = self.constant(torch._C._dynamo.guards._empty_strided_cuda)  # type: ignore[attr-defined]
                empty = f"{empty} if {self.constant(torch._C._get_deterministic_algorithms)}() else {quick}"
            yield f"stream = {self.constant(driver.get_current_stream)}({index})"
        yield f"if WATCHERS: show({self.constant([step for step in steps if isinstance(step, Launch)])})"
        if self.plan.allocated:
            yield f"empty = {empty}"

    def allocations(self) -> Iterator[str]:
        pooled, pool_bytes = [], 0
        for whole in self.plan.allocated:
            buffer, name = whole.buffer, self.names[whole.buffer]
            if buffer in self.tensors or (buffer in self.addressed and not POOLS_SCRATCH):
                layout = self.tensors.get(buffer, whole)
                yield f"{name}_tensor = empty({self.values((layout.shape, layout.strides, layout.dtype))})"
                if buffer in self.addressed:
                    yield f"{name} = {name}_tensor.data_ptr()"
            elif buffer in self.addressed:
                pooled.append(f"{name} = pool_address + {self.value(pool_bytes)}")
                pool_bytes += cdiv(buffer.nbytes, _POOL_ALIGNMENT) * _POOL_ALIGNMENT
        if pooled:
            yield f"pool = empty({self.values(((pool_bytes,), (1,), torch.uint8))})"
            yield "pool_address = pool.data_ptr()"
            yield from pooled

    def launch(self, step: Launch) -> str:
        if not self.by_address:
            arguments = self.values((step, step.grid, *step.arguments.values()))
            return f"{self.constant(interpret)}({arguments})"
        launcher = launcher_of(step)
        tensor_maps = iter(launcher.tensor_maps)
        packed = [self.argument(value, launcher.signature[name], tensor_maps) for name, value in step.arguments.items()]
        head = f"{self.values(step.grid)}, stream, {', '.join(map(self.constant, launcher.handles))}"
        self.constant(launcher)  # keeps the binary loaded
        arguments = f"({', '.join(packed)},)" if launcher.takes_a_tuple else ", ".join(packed)
        return f"{self.constant(launcher.run)}({head}, {arguments})"

    def argument(self, value: Any, kind: Any, tensor_maps: Iterator[Any]) -> str:
        """As a launcher takes it."""
        if isinstance(value, Unspecialised):
            value = value.value
        if kind == "constexpr":
            return "None"
        if isinstance(value, tuple):
            fields = zip(value, kind, strict=True)
            return "(" + "".join(f"{self.argument(field, each, tensor_maps)}, " for field, each in fields) + ")"
        if isinstance(value, Descriptor):
            layout = self.values((value.operand.shape, value.operand.strides))
            return f"{self.constant(next(tensor_maps))}({self.address(value.operand)}, {layout})"
        return self.address(value) if isinstance(value, Operand) else self.value(value)

    def address(self, operand: Operand) -> str:
        self.addressed.add(operand.buffer)
        name = self.names[operand.buffer]
        return name if _is_zero(operand.offset) else f"{name} + {self.value(operand.offset)}"

    def torch_call(self, step: TorchCall) -> str:
        keywords = [f"{name}={self.value(value)}" for name, value in step.keywords.items()]
        return f"{self.constant(step.function)}({', '.join([*map(self.value, step.arguments), *keywords])})"

    def value(self, value: Any) -> str:
        """With a tensor for each operand."""
        if isinstance(value, Unspecialised):
            value = value.value
        if isinstance(value, Operand):
            return self.tensor(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{key!r}: {self.value(field)}" for key, field in value.items()) + "}"
        if isinstance(value, list):
            return f"[{self.values(value)}]"
        if isinstance(value, tuple) and not _is_constant(value):
            fields = f"({self.values(value)},)"
            return f"{self.constant(type(value)._make)}({fields})" if hasattr(value, "_make") else fields  # type: ignore[attr-defined]
        return expression(value) if isinstance(value, (Size, Scalar)) else self.constant(value)

    def values(self, values: Any) -> str:
        return ", ".join(map(self.value, values))

    def tensor(self, operand: Operand) -> str:
        buffer = operand.buffer
        if buffer not in self.tensors:
            # A view of the whole buffer, such as a transposed result, is allocated in that form, and costs nothing.
            whole = next(each for each in self.plan.allocated if each.buffer is buffer)
            self.tensors[buffer] = operand if operand is whole or _covers(operand, whole) else whole
        base = f"{self.names[buffer]}_tensor" if buffer.field is None else f"field_{buffer.field}"
        if _spelling(operand) == _spelling(self.tensors[buffer]):
            return base
        return f"view({base}, {self.values((operand.offset, operand.dtype, operand.shape, operand.strides))})"

    def constant(self, value: Any) -> str:
        self.constants.append(value)
        return f"c{len(self.constants) - 1}"


def _is_zero(size: Any) -> bool:
    return not isinstance(known(size), Size) and known(size) == 0


def _is_constant(value: Any) -> bool:
    if isinstance(value, tuple):
        return all(map(_is_constant, value))
    return not isinstance(value, (Operand, Size, Scalar, Unspecialised, list, dict))


def _spelling(operand: Operand) -> tuple[Any, ...]:
    return operand.dtype, *map(expression, (operand.offset, *operand.shape, *operand.strides))


def _covers(view: Operand, whole: Operand) -> bool:
    """Whether the view has each byte of a contiguous buffer once."""
    if not _is_zero(view.offset) or view.numel() * view.element_size() != whole.buffer.nbytes:
        return False
    return view.permute(*sorted(range(view.ndim), key=view.stride, reverse=True)).is_contiguous()
