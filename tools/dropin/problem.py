"""One call of a kernel's public function: making its inputs, running it and judging its results."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from .parity import ParityError, Tolerance, compare, compare_exactly

# An output larger than this is compared on a sample of its rows, and only searched for NaN elsewhere.
_FULLY_COMPARED_ELEMENTS = 1 << 25
_SAMPLED_ROWS = 97


@dataclass
class Problem:
    function: str
    arguments: dict[str, Any]
    # In the order returned. None asks for exact equality.
    outputs: dict[str, Tolerance | None]
    # The inputs' precision, for a reference that takes one.
    precision: torch.dtype | None = None
    # The arguments whose first dimension runs over independent rows, as every output's then does.
    row_arguments: Sequence[str] = field(default=())
    # Whether a fast path, where there is one, must take this call (True), must not (False), or may (None).
    fast: bool | None = True
    # The arguments that the call may leave anything in.
    scratch: Sequence[str] = field(default=())
    # Whether the outputs are arguments, which the call fills. Those in `arguments` then only give their layout.
    in_place: bool = False
    # What the reference takes instead, such as a torch function for a Triton one.
    reference_arguments: dict[str, Any] = field(default_factory=dict)

    def call(self, api: Any, **overrides: Any) -> list[Tensor]:
        return self.call_function(getattr(api, self.function), **overrides)

    def call_function(self, function: Callable[..., Any], **overrides: Any) -> list[Tensor]:
        arguments = {**self.arguments, **overrides}
        if not self.in_place:
            results = function(**arguments)
            return [results] if isinstance(results, Tensor) else list(results)
        # Fresh outputs, so that no call can pass on an earlier one's result. A reference's are in its precision.
        layouts, dtype = {name: arguments[name] for name in self.outputs}, overrides.get("precision")
        outputs = {
            name: like.new_empty_strided(like.shape, like.stride(), dtype=dtype) for name, like in layouts.items()
        }
        function(**arguments | outputs)
        return list(outputs.values())

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}


class Case(Protocol):
    def build(self, kernel: ModuleType) -> Problem:
        """Make the inputs, on the default device and from the global random state."""


def make_problem(name: str, case: Case, kernel: ModuleType, device: str, draw: int = 0) -> Problem:
    """The same name and draw always give the same inputs on the same kind of device."""
    torch.manual_seed(zlib.crc32(name.encode()) + draw)
    with torch.device(device):
        return case.build(kernel)


@contextmanager
def poisoned_allocations() -> Iterator[None]:
    """Make `torch.empty` and its kin return NaN, or the largest integer, as torch's deterministic mode does."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def judge(kernel: ModuleType, problem: Problem, results: Sequence[Tensor]) -> float:
    """Compare with the kernel's reference. Return the largest share of an allowance used, or raise ParityError."""
    if len(results) != len(problem.outputs):
        raise ParityError(f"expected {list(problem.outputs)}, got {len(results)} results")
    sample: dict[str, Any] = {}
    rows = compared_rows(problem, results)
    if isinstance(rows, Tensor):
        sample = {name: value[rows] for name, value in problem.tensors().items() if name in problem.row_arguments}
        for (name, tolerance), result in zip(problem.outputs.items(), results, strict=True):
            _require_numbers(name, result, tolerance is not None and tolerance.may_be_infinite)

    sample |= problem.reference_arguments
    if problem.precision is None:
        exact = rough = problem.call(kernel.reference, **sample)
    else:
        exact = problem.call(kernel.reference, **sample, precision=torch.float64)
        rough = problem.call(kernel.reference, **sample, precision=problem.precision)
    worst = 0.0
    for position, (name, tolerance) in enumerate(problem.outputs.items()):
        if tolerance is None:
            compare_exactly(name, results[position][rows], exact[position])
        else:
            worst = max(worst, compare(name, results[position][rows], exact[position], rough[position], tolerance))
    return worst


def compared_rows(problem: Problem, results: Sequence[Tensor]) -> Tensor | slice:
    """All rows, or a sample spread evenly from the first to the last."""
    first = results[0]
    if not problem.row_arguments or first.numel() <= _FULLY_COMPARED_ELEMENTS:
        return slice(None)
    return (torch.arange(_SAMPLED_ROWS, device=first.device) * (len(first) - 1) // (_SAMPLED_ROWS - 1)).unique()


def _require_numbers(name: str, result: Tensor, may_be_infinite: bool) -> None:
    for part in result.chunk(16):
        if (part.isnan() if may_be_infinite else ~part.isfinite()).any():
            raise ParityError(f"{name}: holds NaN or an infinity")
