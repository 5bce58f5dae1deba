"""An eager call is one plan. For torch it is two ops, since one that mutates its arguments returns nothing."""

from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan
from ..decode.op import add_attention
from ..decode.operands import Operands, refuse_gradients
from .call import Paged, checked, pool_of
from .portable.plan import Listing, add_append, add_listing


def _outputs(q: AnyTensor, v_cache: AnyTensor) -> tuple[AnyTensor, AnyTensor]:
    batch, queries, heads, _ = q.shape
    out = q.new_empty((batch, queries, heads, v_cache.shape[3]))
    return out, q.new_empty((batch, queries, heads), dtype=torch.float32)


def _plan_append(plan: Plan, call: Paged) -> None:
    add_append(plan, checked(call))


def _plan_attend(plan: Plan, call: Paged) -> tuple[Operand, Operand]:
    call = checked(call)
    out, lse = _outputs(call.q, call.v_cache)
    batch, queries, heads, value_size = out.shape
    requests, k, v = batch * queries, pool_of(call.k_cache), pool_of(call.v_cache)
    indptr, indices = add_listing(plan, Listing.of(call))
    rows = call.q.reshape(requests, heads, call.q.shape[3])
    operands = Operands.plain(rows, k, v, indptr, indices, call.softmax_scale, call.softcap, call.s_aux)
    add_attention(plan, operands, out.view(requests, heads, value_size), lse.view(requests, heads))
    return out, lse


def _plan(plan: Plan, call: Paged) -> Any:
    _plan_append(plan, call)
    out, lse = _plan_attend(plan, call)
    return (out, lse.mT) if call.return_softmax_lse else out


def _trace(call: Paged) -> Any:
    call = checked(call)
    refuse_gradients(call)
    if call.k is not None:
        ops.append_paged.default(*call)
    out, lse = ops.attend_paged.default(*call)
    return (out, lse.mT) if call.return_softmax_lse else out


_GROWING = ("block_table", "softmax_scale")
PAGED = Operation(Paged, _plan, _trace, growing=_GROWING)
_APPEND = Operation(Paged, _plan_append, growing=_GROWING)
_ATTEND = Operation(Paged, _plan_attend, growing=_GROWING)

# The fields of `Paged` after the caches.
_SCHEMA = (
    "Tensor? k, Tensor? v, Tensor cache_seqlens, Tensor block_table, float softmax_scale, bool causal, int left,"
    " int right, float softcap, Tensor? s_aux, bool return_softmax_lse"
)
torch.library.define(
    add_op_namespace_prefix("append_paged"), f"(Tensor q, Tensor(a!) k_cache, Tensor(b!) v_cache, {_SCHEMA}) -> ()"
)
torch.library.define(
    add_op_namespace_prefix("attend_paged"),
    f"(Tensor q, Tensor k_cache, Tensor v_cache, {_SCHEMA}) -> (Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("append_paged"))
def _fake_append(*_: object) -> None:
    """It only writes to the caches."""


@torch.library.register_fake(add_op_namespace_prefix("attend_paged"))
def _fake_attend(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return _outputs(q, v_cache)


@torch.library.impl(add_op_namespace_prefix("append_paged"), "default")
def _append(*fields: Any) -> None:
    _APPEND.run(Paged(*fields))


@torch.library.impl(add_op_namespace_prefix("attend_paged"), "default")
def _attend(*fields: Any) -> tuple[Tensor, Tensor]:
    return _ATTEND.run(Paged(*fields))
