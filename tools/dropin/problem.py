"""One call of a kernel's public function: making its inputs, running it and judging its results."""

import warnings
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any, Protocol

import torch
from torch import Tensor

from .parity import ParityError, Tolerance, compare, compare_exactly

# An output larger than this is compared on a sample of its rows, and only searched for NaN elsewhere.
_FULLY_COMPARED_ELEMENTS = 1 << 25

# Among a differentiated problem's arguments, the gradient of the first output. The function is not given it.
OUTPUT_GRADIENT = "output_gradient"


@dataclass
class Problem:
    function: str
    arguments: dict[str, Any]
    # In the order returned. None asks for exact equality.
    outputs: dict[str, Tolerance | None]
    # The inputs' precision, for a reference that takes one.
    precision: torch.dtype | None = None
    # The arguments whose `row_dimension` runs over independent rows, as every output's then does.
    row_arguments: Sequence[str] = field(default=())
    row_dimension: int = 0
    sampled_rows: int = 97
    # Whether the Hopper path must take this call (True), must not (False), or may (None).
    fast: bool | None = True
    # On NVIDIA's other cards, each set of paths that the call's launches may take.
    on_ampere: Sequence[set[str]] = ({"portable"},)
    # Likewise on Hopper, in place of `fast`, for a call of several operations.
    on_hopper: Sequence[set[str]] = ()
    # Whether the call is of an operation that has only one path, and so must choose none.
    pathless: bool = False
    # The arguments that the call may leave anything in.
    scratch: Sequence[str] = field(default=())
    # Whether the outputs are arguments, which the call fills. Those in `arguments` then only give their layout.
    in_place: bool = False
    # What the reference takes instead, such as a torch function for a Triton one.
    reference_arguments: dict[str, Any] = field(default_factory=dict)
    # The arguments whose gradients follow the function's results in `outputs`.
    differentiated: Sequence[str] = field(default=())
    # The gradient of the function's second result, if the loss depends on that too.
    second_gradient: Tensor | None = None
    # What the call may allocate on a GPU beside its results.
    most_scratch_bytes: int = 128 << 20
    # The arguments that the call changes, such as a cache. It gets copies, which follow its results in `outputs`.
    updated: Sequence[str] = field(default=())
    # False where the first output may hold anything. The reference has -inf there.
    written: Tensor | None = None

    def call(self, api: Any, **overrides: Any) -> list[Tensor]:
        return self.call_function(getattr(api, self.function), **overrides)

    def call_function(self, function: Callable[..., Any], **overrides: Any) -> list[Tensor]:
        arguments = {**self.arguments, **overrides}
        if self.differentiated:
            return self._differentiate(function, arguments)
        if not self.in_place:
            copies = self._copy_updated(arguments)
            return [*_listed(function(**arguments | copies)), *copies.values()]
        outputs = self._fresh_outputs(arguments, overrides.get("precision"))
        function(**arguments | outputs)
        return list(outputs.values())

    def bind(self, api: Any) -> Callable[[], list[Tensor]]:
        """The call to time. Each writes the same outputs and copies of `updated`, and leaves those copies out."""
        if self.differentiated:
            return lambda: self.call(api)
        outputs = self._fresh_outputs(self.arguments, None) if self.in_place else {}
        call = partial(getattr(api, self.function), **self.arguments | self._copy_updated(self.arguments) | outputs)
        written = list(outputs.values())
        return (lambda: (call(), written)[1]) if self.in_place else lambda: _listed(call())

    def forward(self, api: Any) -> partial[Any]:
        """The bare function on these very tensors, without the copies, fresh outputs and gradients of `call`."""
        arguments = {name: value for name, value in self.arguments.items() if name != OUTPUT_GRADIENT}
        return partial(getattr(api, self.function), **arguments)

    def tensors(self) -> dict[str, Tensor]:
        return {name: value for name, value in self.arguments.items() if isinstance(value, Tensor)}

    def allowed_paths(self, wanted: str) -> list[set[str]]:
        """What `taking(wanted)` may record of this call."""
        if self.pathless:
            return [set()]
        if wanted == "ampere":
            return list(self.on_ampere)
        if wanted == "hopper" and self.on_hopper:
            return list(self.on_hopper)
        return [{wanted}, {"portable"}] if self.fast is None else [{wanted if self.fast else "portable"}]

    def _fresh_outputs(self, arguments: dict[str, Any], dtype: torch.dtype | None) -> dict[str, Tensor]:
        """So that no call can pass on an earlier one's result. A reference's are in its precision."""
        layouts = {name: arguments[name] for name in self.outputs}
        return {name: like.new_empty_strided(like.shape, like.stride(), dtype=dtype) for name, like in layouts.items()}

    def _copy_updated(self, arguments: dict[str, Any]) -> dict[str, Tensor]:
        originals = {name: arguments[name] for name in self.updated}
        return {name: x.new_empty_strided(x.shape, x.stride()).copy_(x) for name, x in originals.items()}

    def _differentiate(self, function: Callable[..., Any], arguments: dict[str, Any]) -> list[Tensor]:
        output_gradient, precision = arguments.pop(OUTPUT_GRADIENT), arguments.get("precision")
        leaves = {}
        for name in self.differentiated:
            leaf = arguments[name].detach()
            # A gradient has its tensor's dtype, and a reference's must not be rounded to the input's.
            leaves[name] = leaf.to(torch.promote_types(leaf.dtype, precision or leaf.dtype)).requires_grad_()
        results = _listed(function(**arguments | leaves))
        given = [output_gradient.to(results[0].dtype)]
        if self.second_gradient is not None:
            given.append(self.second_gradient.to(results[1].dtype))
        gradients = torch.autograd.grad(results[: len(given)], list(leaves.values()), given)
        return [*(result.detach() for result in results), *gradients]


def _listed(results: Any) -> list[Tensor]:
    """The tensors among a function's results, in order, those of a dict included."""
    if isinstance(results, Tensor):
        return [results]
    parts = results.values() if isinstance(results, dict) else results or ()
    return [tensor for part in parts for tensor in _listed(part)]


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
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* does not have a deterministic implementation")
            yield
    finally:
        torch.use_deterministic_algorithms(False)


def judge(kernel: ModuleType, problem: Problem, results: Sequence[Tensor]) -> float:
    """Compare with the kernel's reference. Return the largest share of an allowance used, or raise ParityError."""
    if len(results) != len(problem.outputs):
        raise ParityError(f"expected {list(problem.outputs)}, got {len(results)} results")
    if problem.written is not None:
        results = [results[0].masked_fill(~problem.written, -torch.inf), *results[1:]]
    sample: dict[str, Any] = {}
    rows = compared_rows(problem, results)
    if rows:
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


def compared_rows(problem: Problem, results: Sequence[Tensor]) -> tuple[Tensor | slice, ...]:
    """An index of all rows, which is empty, or of a sample spread evenly from the last to the first."""
    first = results[0]
    if not problem.row_arguments or first.numel() <= _FULLY_COMPARED_ELEMENTS:
        return ()
    last, steps = first.shape[problem.row_dimension] - 1, torch.arange(problem.sampled_rows, device=first.device)
    rows = (last - steps * last // max(problem.sampled_rows - 1, 1)).unique()
    return *[slice(None)] * problem.row_dimension, rows


def _require_numbers(name: str, result: Tensor, may_be_infinite: bool) -> None:
    for part in result.chunk(16):
        if (part.isnan() if may_be_infinite else ~part.isfinite()).any():
            raise ParityError(f"{name}: holds NaN or an infinity")
