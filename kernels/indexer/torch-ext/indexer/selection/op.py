"""The route of every call to one registered op, and the selection as a step of other operations' plans."""

from typing import Any

import torch

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operation, Paths, Plan
from .calls import Decode, Grouped, Paged, Plain, Prefill, Ragged, Selection, Shifted

_PATHS = Paths(__package__, "hopper", "ampere", "portable")
# Binaries or plans depend on these. Any other field may change from one step to the next.
_FIXED = ("k", "tie_break", "group", "are_ends", "is_absolute", "prefers_high", "column_stride")


def select_top(plan: Plan, selection: Selection) -> None:
    """Add the launches that fill `selection.out`. Nothing is checked, and no scratch is needed."""
    _PATHS.build(plan, selection)


def _build(plan: Plan, call: Any) -> AnyTensor:
    selection = call.checked()
    select_top(plan, selection)
    # vLLM's functions return nothing, and a view of their output would cost each call microseconds.
    return None if isinstance(call, (Prefill, Decode)) else selection.out


def _trace(call: Any) -> AnyTensor:
    selection = call.checked()
    ops.select_top.default(*selection._replace(scores=selection.scores.detach()))
    return selection.out


def _operation(fields: Any, *routes: Any) -> Operation:
    return Operation(fields, *routes, growing=[name for name in fields._fields if name not in _FIXED])


PAGED = _operation(Paged, _build, _trace)
RAGGED = _operation(Ragged, _build, _trace)
PLAIN = _operation(Plain, _build, _trace)
GROUPED = _operation(Grouped, _build, _trace)
SHIFTED = _operation(Shifted, _build, _trace)
PREFILL = _operation(Prefill, _build, _trace)
DECODE = _operation(Decode, _build, _trace)
_CHECKED = _operation(Selection, select_top)

torch.library.define(
    add_op_namespace_prefix("select_top"),
    "(Tensor scores, Tensor lengths, Tensor(a!) out, Tensor? starts, bool are_ends, bool is_absolute, "
    "SymInt? group, Tensor? offsets, Tensor? table, SymInt page_size, Tensor? requests, Tensor? first_rows, "
    "Tensor? first_pages, Tensor(b!)? positions, bool prefers_high) -> ()",
)
torch.library.impl(add_op_namespace_prefix("select_top"), "default", lambda *call: _CHECKED.run(Selection(*call)))
torch.library.register_fake(add_op_namespace_prefix("select_top"), lambda *_: None)
