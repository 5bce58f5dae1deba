"""The route of a call: to the registered op if torch must see it, and otherwise straight to its plan."""

import numbers
import os
import threading
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    _are_functorch_transforms_active,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
    is_grad_enabled,
)
from torch.compiler import is_compiling
from torch.utils._device import DeviceContext

from .operand import ALIGNMENT
from .paths import BACKEND
from .plan import Plan
from .replay import MISS, Run, runner, zeroed_results

MOST_KEYS = 512
MOST_PLANS_FOR_A_KEY = 16

# While this holds a list, calls only plan, and add their plans to it.
REHEARSED: ContextVar[list[Plan] | None] = ContextVar("rehearsed", default=None)

OPERATIONS: list["Operation"] = []

_PLAIN_TENSORS = frozenset({Tensor, torch.nn.Parameter})
# Values that cannot change, or hold a tensor. Any other makes a call take the registered op.
_USUAL_CONSTANTS = frozenset({bool, int, float, str, torch.dtype})
_CONSTANTS = (numbers.Number, str, torch.device)
_MISALIGNMENT = ALIGNMENT - 1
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
        track: `(call, run) -> results`, in place of `differentiate` where the forward pass is this very plan.
            `run()` needs gradients to be off, and saves a second look at every tensor.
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
        track: Callable[[Any, Callable[[], Any]], Any] | None = None,
        growing: Sequence[str] = (),
        settings: Sequence[str] = (),
    ) -> None:
        self._plan = plan
        self._trace: Any = trace
        self._differentiate: Any = differentiate or trace
        self._track = track
        self._growing = {fields._fields.index(name) for name in growing}
        self._grows = [name in growing for name in fields._fields]
        self._settings = [os.environ.encodekey(name) for name in (BACKEND, *settings)]
        # Read with no lock: an entry is replaced whole, and never changed.
        self._runs: dict[tuple, tuple[Run, ...]] = {}
        self._lock = threading.Lock()
        OPERATIONS.append(self)

    def __call__(self, call: tuple) -> Any:
        if is_compiling() or _len_torch_dispatch_stack() or _are_functorch_transforms_active() or _is_tracing():
            return self._trace(call)
        if not _is_torch_function_mode_enabled():
            return self.run(call, False)
        if not all(isinstance(mode, DeviceContext) for mode in torch.overrides._get_current_function_mode_stack()):
            return self._trace(call)
        # A default device means nothing to a plan, and would send each look at a tensor through Python.
        with torch._C.DisableTorchFunction():
            return self.run(call, False)

    def run(self, call: tuple, is_in_op: bool = True) -> Any:
        """Run the call's plan, making it if need be. Outside the registered op, it may still have to go there."""
        # All that a check or a plan can read, but for what the plan's guards cover.
        key: list[Any] = [*map(_setting, self._settings)]
        addresses = []
        needs_gradients, tracks_gradients = False, not is_in_op and is_grad_enabled()
        try:
            for value, grows in zip(call, self._grows):  # noqa: B905
                kind = type(value)
                if kind in _PLAIN_TENSORS or (is_in_op and isinstance(value, Tensor)):
                    address = value.data_ptr()
                    addresses.append(address)
                    if grows:
                        key += value.ndim, value.dtype, value.device, value.is_neg(), address & _MISALIGNMENT
                    else:
                        key += value.shape, value.stride(), value.dtype, value.device, value.is_neg()
                        key.append(address & _MISALIGNMENT)
                    if tracks_gradients and value.requires_grad:
                        needs_gradients = True
                elif value is None:
                    key.append(None)
                elif kind in _USUAL_CONSTANTS or isinstance(value, _CONSTANTS):
                    key += kind, None if grows and (kind is int or kind is float) else value
                else:
                    raise NotImplementedError(f"a plan cannot depend on a {kind.__name__}")
        except RuntimeError:  # also from a tensor with no strides or no storage
            if is_in_op:
                raise
            addresses = []
        if not addresses:
            return self._trace(call)
        if not needs_gradients:
            return self._look_up_and_run(call, tuple(key), addresses, is_in_op)
        if self._track is None:
            return self._differentiate(call)
        return self._track(call, partial(self._look_up_and_run, call, tuple(key), addresses, is_in_op))

    def _look_up_and_run(self, call: tuple, key: tuple, addresses: list[int], is_in_op: bool) -> Any:
        runs = self._runs.get(key, ()) if REHEARSED.get() is None else ()
        for run in runs:
            results = run(call, addresses)
            if results is not MISS:
                if run is not runs[0]:
                    self._keep_first(key, run)
                return results
        return self._plan_and_run(call, key, addresses, is_in_op)

    def _plan_and_run(self, call: tuple, key: tuple, addresses: list[int], is_in_op: bool) -> Any:
        if not is_in_op and any(isinstance(x, Tensor) and (x.is_meta or x.is_neg()) for x in call):
            return self._trace(call)
        plan = Plan()
        try:
            plan.results = self._plan(plan, plan.describe(call, self._growing))
            is_refused = False
        except (TypeError, ValueError):
            if is_in_op:
                raise
            is_refused = True
        if is_refused:
            # Checked again on the tensors themselves, so that a bad call has one error, whichever route it takes.
            return self._trace(call)
        rehearsed = REHEARSED.get()
        if rehearsed is not None:
            rehearsed.append(plan)
            return zeroed_results(plan)(call, addresses)
        run = runner(plan)
        self._keep_first(key, run)
        return run(call, addresses)

    def _keep_first(self, key: tuple, run: Run) -> None:
        with self._lock:
            others = [other for other in self._runs.get(key, ()) if other is not run]
            self._runs[key] = (run, *others[: MOST_PLANS_FOR_A_KEY - 1])
            if len(self._runs) > MOST_KEYS:
                del self._runs[next(iter(self._runs))]


def forget_plans() -> None:
    for operation in OPERATIONS:
        with operation._lock:
            operation._runs.clear()
