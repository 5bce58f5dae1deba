"""The checks, outputs and registration of the merge."""

from typing import NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, check_strided, check_tensor, is_tensor
from ..limits import FLOATS, LARGEST_HEAD_SIZE

_PATHS = Paths(__package__, "portable")


class States(NamedTuple):
    outputs: AnyTensor
    lses: AnyTensor


class Call(NamedTuple):
    outputs: Operand  # [shards, batch, tokens, heads, d_v]
    lses: Operand  # [shards, batch, tokens, heads]
    out: Operand  # dense in that order, as is `lse`
    lse: Operand


def _checked(call: States) -> States:
    outputs, lses = call
    has_tokens = is_tensor(outputs) and outputs.ndim == 5
    rows = ("shards", "batch", "tokens", "heads") if has_tokens else ("shards", "batch", "heads")
    check_tensor("outputs", outputs, (*rows, "d_v"), FLOATS)
    sizes = outputs.shape
    if not 1 <= sizes[-1] <= LARGEST_HEAD_SIZE:
        raise ValueError(f"outputs' last dimension must be from 1 to {LARGEST_HEAD_SIZE}, got {sizes[-1]}")
    shape = (sizes[0], sizes[1], sizes[3], sizes[2]) if has_tokens else sizes[:3]
    check_strided("lses", lses, shape, (torch.float32,), outputs.device)
    return call


torch.library.define(add_op_namespace_prefix("merge_states"), "(Tensor outputs, Tensor lses) -> (Tensor, Tensor)")


@torch.library.register_fake(add_op_namespace_prefix("merge_states"))
def _outputs(outputs: AnyTensor, lses: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    lse = lses.new_empty(outputs.shape[1:-1])
    return outputs.new_empty(outputs.shape[1:]), lse.mT if outputs.ndim == 5 else lse


def _plan(plan: Plan, call: States) -> tuple[Operand, Operand]:
    outputs, lses = _checked(call)
    out, lse = _outputs(outputs, lses)
    by_token = (outputs, lses.mT) if outputs.ndim == 5 else (outputs[:, :, None], lses[:, :, None])
    _PATHS.build(plan, Call(*by_token, out, lse))
    return out, lse


def _trace(call: States) -> tuple[Tensor, Tensor]:
    return ops.merge_states.default(*_checked(call))


MERGE = Operation(States, _plan, _trace, growing=("outputs", "lses"))


@torch.library.impl(add_op_namespace_prefix("merge_states"), "default")
def _merge_states(outputs: Tensor, lses: Tensor) -> tuple[Tensor, Tensor]:
    return MERGE.run(States(outputs, lses))
