"""The route of a call that only writes into tensors, which is every call but the differentiable one."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from ._ops import add_op_namespace_prefix, ops
from ._runtime import Operation, Paths, Plan


def writing_operation(
    name: str,
    schema: str,
    fields: Any,
    paths: Paths,
    checked: Callable[[Any], Any],
    growing: Sequence[str],
    results: Callable[[Any], Any] = lambda _: None,
) -> Operation:
    """Register an op that takes the `fields` of a checked call, as `schema` lists them, and returns nothing.

    Args:
        checked: gives the call with its outputs allocated and its unused arguments dropped, or None if there is nothing
            to do. It must accept its own result, which the op's body plans.
        results: what the public function returns, from the checked call.
    """
    torch.library.define(add_op_namespace_prefix(name), f"({schema}) -> ()")
    op = getattr(ops, name).default

    def build(plan: Plan, call: Any) -> Any:
        call = checked(call)
        if call is not None:
            paths.build(plan, call)
        return results(call)

    def trace(call: Any) -> Any:
        call = checked(call)
        if call is not None:
            op(*call)
        return results(call)

    def body(*arguments: Any) -> None:
        operation.run(fields(*arguments))

    operation = Operation(fields, build, trace, growing=growing)
    torch.library.impl(add_op_namespace_prefix(name), "default", body)
    torch.library.register_fake(add_op_namespace_prefix(name), lambda *_: None)
    return operation
