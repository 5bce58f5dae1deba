"""A dense cache goes to the kernels of `decode` as it lies, with no page table."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Plan, UnsupportedError, check_strided, check_tensor
from ..decode.call import Dense
from ..decode.op import add_attention
from ..decode.operands import Operands, check_heads, checked_scoring, refuse_gradients
from ..limits import FLOATS, MASK_DTYPES, MOST_TOKENS, SINK_DTYPES


class DenseDecode(NamedTuple):
    """The arguments of `decode_attention_dense`."""

    q: AnyTensor
    k_cache: AnyTensor
    v_cache: AnyTensor
    mask: AnyTensor
    sm_scale: float | None
    logit_cap: float
    sinks: AnyTensor


def _checked(call: DenseDecode) -> DenseDecode:
    q, k, v, mask = call[:4]
    check_tensor("q", q, ("batch", "heads", "queries", "d"), FLOATS)
    batch, heads, queries, head_size = q.shape
    check_tensor("k_cache", k, (batch, "kv_heads", "tokens", head_size), (q.dtype,), q.device)
    _, kv_heads, tokens, _ = k.shape
    check_tensor("v_cache", v, (batch, kv_heads, tokens, "d_v"), (q.dtype,), q.device)
    check_heads(heads, kv_heads, head_size, v.shape[3], "k_cache", "v_cache")
    if batch * queries * tokens > MOST_TOKENS:
        raise UnsupportedError(
            f"q's rows times k_cache's tokens must be below 2**31, got {batch * queries} and {tokens}"
        )
    if mask is not None:
        check_strided("mask", mask, ("batch", "heads", "queries", tokens), MASK_DTYPES, q.device)
        if any(mask.shape[dim] != 1 and mask.shape[dim] != q.shape[dim] for dim in range(3)):
            raise ValueError(f"mask must broadcast to {[batch, heads, queries, tokens]}, got {list(mask.shape)}")
    if call.sinks is not None:
        check_tensor("sinks", call.sinks, (heads,), SINK_DTYPES, q.device)
    scale, cap = checked_scoring("sm_scale", call.sm_scale, "logit_cap", call.logit_cap, head_size)
    return DenseDecode(q, k, v, mask, scale, cap, call.sinks)


def _output(q: AnyTensor, v: AnyTensor) -> AnyTensor:
    batch, heads, queries, _ = q.shape
    return q.new_empty((batch, queries, heads, v.shape[3]))


def _pinned(x: Any, growing: int) -> Any:
    """Hold the plan to every size but one, so that a run has only that one to follow."""
    if not isinstance(x, Operand):
        return x
    return x.as_strided([size if dim == growing else int(size) for dim, size in enumerate(x.shape)], x.strides)


def _first_sequence(cache: Operand) -> Operand:
    """As a pool of slots, [tokens, kv_heads, d]."""
    return cache.as_strided(cache.shape[1:], cache.strides[1:]).transpose(0, 1)


def _plan(plan: Plan, call: DenseDecode) -> Operand:
    pinned = _pinned(call.k_cache, 2), _pinned(call.v_cache, 2), _pinned(call.mask, 3)
    q, k, v, mask, scale, cap, sinks = _checked(DenseDecode(call.q, *pinned, *call[4:]))
    out = _output(q, v)
    batch, queries, heads, value_size = out.shape
    requests = batch * queries
    rows = q.transpose(1, 2).reshape(requests, heads, q.shape[3])
    operands = Operands.plain(rows, _first_sequence(k), _first_sequence(v), None, None, scale, cap, sinks)
    dense = Dense(queries, k.strides[0] if batch > 1 else 0, v.strides[0] if batch > 1 else 0, mask)
    lse = q.new_empty((requests, heads), dtype=torch.float32)
    add_attention(plan, operands, out.view(requests, heads, value_size), lse, dense=dense)
    return out


def _trace(call: DenseDecode) -> Tensor:
    checked = _checked(call)
    refuse_gradients(call)
    return ops.dense.default(*checked)


DENSE = Operation(DenseDecode, _plan, _trace, growing=("k_cache", "v_cache", "mask", "sm_scale"))

torch.library.define(
    add_op_namespace_prefix("dense"),
    "(Tensor q, Tensor k_cache, Tensor v_cache, Tensor? mask, float scale, float cap, Tensor? sinks) -> Tensor",
)


@torch.library.register_fake(add_op_namespace_prefix("dense"))
def _fake(q: Tensor, k_cache: Tensor, v_cache: Tensor, *_: object) -> Tensor:
    return _output(q, v_cache)


@torch.library.impl(add_op_namespace_prefix("dense"), "default")
def _run(*fields: Any) -> Tensor:
    return DENSE.run(DenseDecode(*fields))
