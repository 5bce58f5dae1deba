"""The checks, outputs and registration of the merge."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, check_tensor
from ..limits import FLOATS, LARGEST_HEAD_SIZE

_PATHS = Paths(__package__, "portable")


class States(NamedTuple):
    outputs: AnyTensor
    lses: AnyTensor


class Call(NamedTuple):
    outputs: Operand
    lses: Operand
    out: Operand  # contiguous, as is `lse`
    lse: Operand


def _checked(call: States) -> States:
    outputs, lses = call
    check_tensor("outputs", outputs, ("shards", "batch", "heads", "d_v"), FLOATS)
    if not 1 <= outputs.shape[3] <= LARGEST_HEAD_SIZE:
        raise ValueError(f"outputs' last dimension must be from 1 to {LARGEST_HEAD_SIZE}, got {outputs.shape[3]}")
    check_tensor("lses", lses, outputs.shape[:3], (torch.float32,), outputs.device)
    return call


torch.library.define(add_op_namespace_prefix("merge_states"), "(Tensor outputs, Tensor lses) -> (Tensor, Tensor)")


@torch.library.register_fake(add_op_namespace_prefix("merge_states"))
def _outputs(outputs: AnyTensor, lses: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    return outputs.new_empty(outputs.shape[1:]), lses.new_empty(lses.shape[1:])


def _plan(plan: Plan, call: States) -> tuple[Operand, Operand]:
    results = _outputs(*_checked(call))
    _PATHS.build(plan, Call(*call, *results))
    return results


def _trace(call: States) -> tuple[Tensor, Tensor]:
    return ops.merge_states.default(*_checked(call))


MERGE = Operation(States, _plan, _trace, growing=("outputs", "lses"))


@torch.library.impl(add_op_namespace_prefix("merge_states"), "default")
def _merge_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return MERGE.run(States(outputs, lses))
