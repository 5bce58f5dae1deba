"""The route of a call: to the registered op if torch must see it, and otherwise straight to its plan."""

import numbers
import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from .paths import BACKEND
from .plan import Plan
from .replay import MISS, NEEDS_GRADIENTS, PLAIN_TENSORS, Run, runner, zeroed_results

MOST_KEYS = 256
MOST_PLANS_FOR_A_KEY = 128
# Plans that take turns stay where they are, or each would always be the last one tried.
_NEAR_THE_FRONT = 6

# While this holds a list, calls only plan, and add their plans to it.
REHEARSED: ContextVar[list[Plan] | None] = ContextVar("rehearsed", default=None)

OPERATIONS: list["Operation"] = []

# `os.environ.get` takes a microsecond to miss a name.
_setting = os.environ._data.get  # type: ignore[attr-defined]


class Operation:
    """One kind of call, as a tuple of tensors and constants.

    Args:
        fields: the `NamedTuple` class of its calls.
        plan: `(plan, call) -> results`. It checks the call, whose tensors are now operands, and adds the steps.
            It may depend only on the call, the device and `settings`.
        trace: `(call) -> results`. It checks the call and gives it to the registered op, whose body calls `run`.
            None for an operation that only such a body runs.
        differentiate: stands in for `trace` in an eager call that needs gradients.
        growing: the fields whose value, or whose sizes and strides, may change with no need to plan again.
        settings: the environment variables that `plan` reads.
    """

    def __init__(
        self,
        fields: Any,
        plan: Callable[[Plan, Any], Any],
        trace: Callable[[Any], Any] | None = None,
        *,
        differentiate: Callable[[Any], Any] | None = None,
        growing: Sequence[str] = (),
        settings: Sequence[str] = (),
    ) -> None:
        self._plan = plan
        self._trace: Any = trace
        self._differentiate: Any = differentiate or trace
        self._growing = {fields._fields.index(name) for name in growing}
        self._backend, *self._settings = (os.environ.encodekey(name) for name in (BACKEND, *settings))
        # The field whose shape divides the plans among keys, as a weight's tells a model's layers apart.
        self._keyed: int | None = None
        # Read with no lock: an entry is replaced whole, and never changed.
        self._runs: dict[Any, tuple[Run, ...]] = {}
        self._lock = threading.Lock()
        OPERATIONS.append(self)

    def __call__(self, call: tuple) -> Any:
        if is_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
            return self._trace(call)
        if not _is_torch_function_mode_enabled():
            return self.run(call, True)
        modes = torch.overrides._get_current_function_mode_stack()
        has_subclass = any(isinstance(x, Tensor) and type(x) not in PLAIN_TENSORS for x in call)
        if has_subclass or not all(isinstance(mode, DeviceContext) for mode in modes):
            return self._trace(call)
        # A default device means nothing to a plan, and would send each look at a tensor through Python.
        with torch._C.DisableTorchFunction():
            return self.run(call, True)

    def run(self, call: tuple, is_eager: bool = False) -> Any:
        """Run the call's plan, making it if need be. An eager call may still have to go to the registered op."""
        try:
            key = self._key(call)
            runs = self._runs.get(key, ()) if REHEARSED.get() is None else ()
        except (TypeError, RuntimeError):  # a fake tensor's shape has no hash, and a nested tensor has no shape
            return self._trace(call)
        for run in runs:
            results = run(call, is_eager)
            if results is NEEDS_GRADIENTS:
                return self._differentiate(call)
            if results is not MISS:
                if run is not runs[0] and runs.index(run) >= _NEAR_THE_FRONT:
                    self._keep_first(key, run)
                return results
        if is_eager and not all(map(_is_plain, call)):
            return self._trace(call)
        if is_eager and torch.is_grad_enabled() and any(isinstance(x, Tensor) and x.requires_grad for x in call):
            return self._differentiate(call)
        return self._plan_and_run(call, is_eager)

    def _key(self, call: tuple) -> tuple:
        shape = None if self._keyed is None else getattr(call[self._keyed], "shape", None)
        if self._settings:
            return shape, _setting(self._backend), *map(_setting, self._settings)
        return shape, _setting(self._backend)

    def _plan_and_run(self, call: tuple, is_eager: bool) -> Any:
        plan = Plan()
        try:
            plan.results = self._plan(plan, plan.describe(call, self._growing))
            is_refused = False
        except (TypeError, ValueError):
            if not is_eager:
                raise
            is_refused = True
        if is_refused:
            # Checked again on the tensors themselves, so that a bad call has one error, whichever route it takes.
            return self._trace(call)
        rehearsed = REHEARSED.get()
        if rehearsed is not None:
            rehearsed.append(plan)
            return zeroed_results(plan, call)(call, False)
        if not self._runs:
            fields = (operand.buffer.field for operand in plan.given)
            self._keyed = next((field for field in fields if field not in self._growing), None)
        run = runner(plan, call)
        self._keep_first(self._key(call), run)
        return run(call, False)

    def _keep_first(self, key: tuple, run: Run) -> None:
        with self._lock:
            others = [other for other in self._runs.get(key, ()) if other is not run]
            self._runs[key] = (run, *others[: MOST_PLANS_FOR_A_KEY - 1])
            if len(self._runs) > MOST_KEYS:
                del self._runs[next(iter(self._runs))]


def _is_plain(value: Any) -> bool:
    """Whether a plan may depend on it: a tensor that is just its memory, or a value that cannot change."""
    if type(value) not in PLAIN_TENSORS:
        is_numpy_flag = type(value).__module__ == "numpy" and type(value).__name__ in ("bool", "bool_")
        return value is None or is_numpy_flag or isinstance(value, (numbers.Number, str, torch.dtype, torch.device))
    is_strided = value.layout == torch.strided and not value.is_nested
    return is_strided and not (value.is_meta or value.is_neg()) and torch._C._has_storage(value)


def forget_plans() -> None:
    for operation in OPERATIONS:
        with operation._lock:
            operation._runs.clear()
