"""Whether a call is of the kind that a plan was made for: alike in all that a check or the plan could read."""

import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .operand import ALIGNMENT, Operand
from .plan import Plan
from .sizes import Scalar, Size, known

_VARIABLE = re.compile(r"\b(?:size|stride|field|given)_\w+")

Dimensions = Sequence[Sequence[int | None]]


def conditions(plan: Plan, call: tuple, constant: Callable[[Any], str]) -> Iterator[str]:
    """Python on the call's fields, which is safe in this order whatever they hold."""
    names: dict[int, str] = {}
    matched: list[tuple[str, Tensor, Operand]] = []
    repeated: list[tuple[str, Tensor, Operand]] = []
    for field, (value, described) in enumerate(zip(call, plan.described, strict=True)):
        name = f"field_{field}"
        if isinstance(described, Operand):
            # torch's matcher refuses to see one tensor twice.
            (matched if names.setdefault(id(value), name) == name else repeated).append((name, value, described))
        elif isinstance(described, (Size, Scalar)):
            yield f"type({name}) is {type(value).__name__}"
        elif value is None or isinstance(value, bool):
            yield f"{name} is {value}"
        else:
            yield f"type({name}) is {constant(type(value))} and {name} == {constant(value)}"
    for group in (matched, *([each] for each in repeated)):
        fields, examples, operands = zip(*group, strict=True)
        sizes, strides = [_fixed(each.shape) for each in operands], [_fixed(each.strides) for each in operands]
        yield f"{constant(matcher(examples, sizes, strides))}({', '.join(fields)})"


def guards(plan: Plan) -> Iterator[str]:
    """The rest, on addresses and on the sizes that `conditions` leaves open."""
    aligned = [operand.buffer.address.text for operand in plan.given if operand.buffer.misalignment == 0]
    if aligned:
        yield f"not ({' | '.join(aligned)}) % {ALIGNMENT}"
    for buffer in (operand.buffer for operand in plan.given if operand.buffer.misalignment):
        yield f"{buffer.address.text} % {ALIGNMENT} == {buffer.misalignment}"
    dimensions = (size for operand in plan.given for size in (*operand.shape, *operand.strides))
    matched = {size.text for size in dimensions if isinstance(size, Size)} & plan.guards.fixed
    yield from (guard for guard in plan.guards.conditions.values() if not matched.issuperset(_VARIABLE.findall(guard)))


def _fixed(sizes: Sequence[Any]) -> list[int | None]:
    return [None if isinstance(size, Size) else size for size in map(known, sizes)]


def matcher(examples: Sequence[Tensor], sizes: Dimensions, strides: Dimensions) -> Callable[..., bool]:
    """Whether other values are tensors like the examples, which it does not keep. None matches any size or stride."""
    # Five times as quick as Python, but private, and torch itself no longer needs it.
    if hasattr(torch._C._dynamo.guards, "TensorGuards"):
        in_cpp: Any = torch._C._dynamo.guards.TensorGuards
        return in_cpp(*examples, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check
    expected = [(_traits(x), [*shape, *steps]) for x, shape, steps in zip(examples, sizes, strides, strict=True)]

    def matches(value: Any, traits: tuple, dimensions: list[int | None]) -> bool:
        if not isinstance(value, Tensor) or _traits(value) != traits:
            return False
        return all(
            wanted in (None, found) for wanted, found in zip(dimensions, value.shape + value.stride(), strict=True)
        )

    return lambda *values: all(matches(value, *each) for value, each in zip(values, expected, strict=True))


def _traits(x: Tensor) -> tuple:
    return type(x), x.layout, x.is_nested, x.dtype, x.device, x.ndim, x.requires_grad, x.is_neg()
