"""The two calls' outputs, routes and registered ops."""

from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan
from .calls import Flat, Paged
from .launches import add_flat, add_paged

_FP8 = torch.float8_e4m3fn


def _new_indices(q: AnyTensor, k: int) -> AnyTensor:
    return q.new_empty((q.shape[0], q.shape[1] if q.ndim == 4 else 1, k), dtype=torch.int32)


def _plan(plan: Plan, call: Flat | Paged) -> Operand:
    call = call.checked()
    out = _new_indices(call.q, call.k)
    rows = out.shape[0] * out.shape[1]
    if rows > 0 and call.k > 0:
        add: Any = add_flat if isinstance(call, Flat) else add_paged
        add(plan, call, out.as_strided((rows, call.k), (call.k, 1)))
    return out


def _for_op(value: Any) -> Any:
    """Indices have no gradient, and FP8 crosses the op as bytes."""
    if not isinstance(value, Tensor):
        return value
    return value.detach().view(torch.uint8) if value.dtype == _FP8 else value.detach()


def _trace_flat(call: Flat) -> Tensor:
    return ops.select_keys.default(*map(_for_op, call.checked()))


def _trace_paged(call: Paged) -> Tensor:
    return ops.select_paged_keys.default(*map(_for_op, call.checked()))


FLAT = Operation(Flat, _plan, _trace_flat, growing=[name for name in Flat._fields if name != "k"])
PAGED = Operation(Paged, _plan, _trace_paged, growing=[n for n in Paged._fields if n not in ("k", "slot_page_size")])

torch.library.define(
    add_op_namespace_prefix("select_keys"),
    "(Tensor q, Tensor keys, Tensor? scales, Tensor weights, Tensor starts, Tensor ends, SymInt k,"
    " SymInt? max_seqlen_k, Tensor? offsets) -> Tensor",
)
torch.library.define(
    add_op_namespace_prefix("select_paged_keys"),
    "(Tensor q, Tensor kv_cache, Tensor weights, Tensor context_lens, Tensor? block_table, SymInt k,"
    " SymInt? max_context_len, Tensor? first_keys, Tensor? slot_table, SymInt? slot_page_size, bool as_positions)"
    " -> Tensor",
)


def _from_op(x: Tensor) -> Tensor:
    return x.view(_FP8) if x.dtype == torch.uint8 else x


@torch.library.impl(add_op_namespace_prefix("select_keys"), "default")
def _select_keys(q: Tensor, keys: Tensor, *others: Any) -> Tensor:
    return FLAT.run(Flat(_from_op(q), _from_op(keys), *others))


@torch.library.impl(add_op_namespace_prefix("select_paged_keys"), "default")
def _select_paged_keys(q: Tensor, *others: Any) -> Tensor:
    return PAGED.run(Paged(_from_op(q), *others))


@torch.library.register_fake(add_op_namespace_prefix("select_keys"))
def _fake_select_keys(q: Tensor, *others: Any) -> Tensor:
    return _new_indices(q, Flat(q, *others).k)


@torch.library.register_fake(add_op_namespace_prefix("select_paged_keys"))
def _fake_select_paged_keys(q: Tensor, *others: Any) -> Tensor:
    return _new_indices(q, Paged(q, *others).k)
