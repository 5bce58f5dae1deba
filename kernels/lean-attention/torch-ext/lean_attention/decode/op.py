"""Two kinds of call on the same kernels: a `Decode` owns its scratch and result; a `Forward` is given both."""

from typing import Any

import torch
from torch import Tensor

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, check_integer, check_number, checked_flag
from .buffers import check_buffers, check_gate, check_lean_scratch
from .call import NO_LEAN, Call, Decode, Dense, Forward, Gate, Invariant, Lean, SplitK
from .gates import _LEAN_BLOCK_M
from .operands import OPERANDS_SCHEMA, Operands, check_operands
from .scales import on_device

_PATHS = Paths(__package__, "hopper", "ampere", "portable")


def _pinned(call: Any) -> Any:
    """Hold the plan to the caches' heads and channels. One guard then stands for all checks of each."""
    caches = {name: x for name, x in (("k", call.k), ("v", call.v)) if isinstance(x, Operand)}
    pinned = {name: x.as_strided((*x.shape[:1], *map(int, x.shape[1:])), x.strides) for name, x in caches.items()}
    return call._replace(**pinned)


def _build(plan: Plan, call: Call, k_scale_name: str = "k_scale") -> None:
    given = call.operands
    k_factor, v_factor = on_device(plan, k_scale_name, given.k_factor), on_device(plan, "v_scale", given.v_factor)
    _PATHS.build(plan, call._replace(operands=given._replace(k_factor=k_factor, v_factor=v_factor)))


def _checked_decode(call: Decode) -> Operands:
    if call.sm_scale is not None:
        check_number("sm_scale", call.sm_scale)
    operands = check_operands(call, "k_cache", "v_cache")
    if call.out_dtype not in (None, call.q.dtype, torch.float32):
        got = f"{call.out_dtype!r} for {call.q.dtype} queries"
        raise TypeError(f"out_dtype must be q's dtype or torch.float32, got {got}")
    checked_flag("batch_invariant", call.batch_invariant)
    checked_flag("return_lse", call.return_lse)
    return operands


def _outputs(q: AnyTensor, v: AnyTensor, dtype: torch.dtype) -> tuple[AnyTensor, AnyTensor]:
    batch, heads, _ = q.shape
    return q.new_empty((batch, heads, v.shape[2]), dtype=dtype), q.new_empty((batch, heads), dtype=torch.float32)


def _plan_decode(plan: Plan, call: Decode) -> Any:
    operands = _checked_decode(_pinned(call))
    q, k, v = operands.q, operands.k, operands.v
    out, lse = _outputs(q, v, call.out_dtype or q.dtype)
    add_attention(plan, operands, out, lse, from_keys=lies_in_keys(v, k), is_invariant=bool(call.batch_invariant))
    return (out, lse) if call.return_lse else out


def lies_in_keys(v: Operand, k: Operand) -> bool:
    is_narrower_or_wide = v.shape[2] < k.shape[2] or v.shape[2] == k.shape[2] == 512  # MLA without RoPE
    return is_narrower_or_wide and v.starts_with(k) and v.strides == k.strides


def add_attention(
    plan: Plan,
    operands: Operands,
    out: Operand,
    lse: Operand,
    *,
    from_keys: bool = False,
    is_invariant: bool = False,
    dense: Dense | None = None,
) -> None:
    """Fill `out` [B, H, Dv] and a contiguous `lse` [B, H] from checked operands, on scratch of the plan's own.

    It runs Lean, or else a split-K whose bits ignore the rest of the batch.
    """
    call = Call(operands, from_keys, out, None, None, Invariant(), lse_counts_sink=True, dense=dense, lse_out=lse)
    if not is_invariant:
        (batch, heads, value_size), rows = out.shape, (plan.device.multiprocessors, _LEAN_BLOCK_M)
        lean = Lean(lse.new_empty(rows), lse.new_empty(rows), lse.new_empty((*rows, value_size)))
        attn_logits = lse.new_empty((batch, heads, 1, value_size))
        call = call._replace(algorithm=lean, attn_logits=attn_logits, attn_lse=lse, lse_out=None)
    _build(plan, call)


def _trace_decode(call: Decode) -> Any:
    operands = _checked_decode(call)
    out, lse = ops.decode.default(call.out_dtype or call.q.dtype, bool(call.batch_invariant), *operands)
    return (out, lse) if call.return_lse else out


def _checked_forward(call: Forward) -> tuple[Operands, bool, bool]:
    """The operands, whether Lean runs, and whether values are taken from the keys."""
    check_number("sm_scale", call.sm_scale)
    check_integer("page_size", call.page_size, least=1)
    operands = check_operands(call, "k_buffer", "v_buffer", "sm_scale_withk" if call.is_grouped else "k_scale")
    check_buffers(call, operands)
    check_gate(call, operands)
    checked_flag("use_pdl", call.use_pdl)
    checked_flag("stop_at_request_splits", call.stop_at_request_splits)
    has_mla = checked_flag("has_mla", call.has_mla)
    is_lean = checked_flag("enable_lean", call.enable_lean) and call.lean_locks is not None
    if is_lean:
        check_lean_scratch(call, operands)
    _, kv_heads, key_size = call.k.shape
    from_keys = has_mla and bool(is_lean or call.is_grouped or call.q.shape[1] != kv_heads)
    if from_keys and call.v.shape[2] > key_size:
        got = f"{call.v.shape[2]} and {key_size} channels"
        raise ValueError(f"has_mla needs v_buffer no wider than k_buffer, got {got}")
    return operands, is_lean, from_keys


def _plan_forward(plan: Plan, call: Forward) -> None:
    call = _pinned(call)
    operands, is_lean, from_keys = _checked_forward(call)
    algorithm = Lean(call.lean_Mp, call.lean_Lp, call.lean_Op) if is_lean else SplitK(call.num_kv_splits)
    attn_logits = call.attn_logits[:, :, : int(call.max_kv_splits)]
    buffers = call.o, attn_logits, call.attn_lse
    gate = None if call.gate is None else Gate(call.gate, call.gate_sinks)
    checked = Call(operands, from_keys, *buffers, algorithm, lse_counts_sink=False, lse_out=call.lse_out, gate=gate)
    _build(plan, checked, "k_scale or sm_scale_withk")  # a registered op does not know which function called it


def _trace_forward(call: Forward) -> None:
    operands, is_lean, from_keys = _checked_forward(call)
    scratch = call.attn_logits, call.attn_lse, call.num_kv_splits, call.max_kv_splits
    buffers = call.o, *scratch, call.lse_out, call.gate, call.gate_sinks, from_keys
    if is_lean:
        ops.lean.default(*buffers, call.lean_Mp, call.lean_Lp, call.lean_Op, call.lean_locks, *operands)
    else:
        ops.split_k.default(*buffers, *operands)


def _without_gradients(call: Any) -> Any:
    """There are none to give, so a scale that is a Parameter need not take its call through the registered op."""
    operation, trace = (DECODE, _trace_decode) if isinstance(call, Decode) else (FORWARD, _trace_forward)
    scales = {"k_scale": call.k_scale, "v_scale": call.v_scale}
    detached = {name: x.detach() for name, x in scales.items() if isinstance(x, Tensor) and x.requires_grad}
    return operation(call._replace(**detached)) if detached else trace(call)


# The batch is left out: each size gets a plan of its own, which is quicker to find than one for all sizes.
_GROWING = ("k", "v", "kv_indices", "aux", "sm_scale", "k_scale", "v_scale")
DECODE = Operation(Decode, _plan_decode, _trace_decode, differentiate=_without_gradients, growing=_GROWING)
FORWARD = Operation(Forward, _plan_forward, _trace_forward, differentiate=_without_gradients, growing=_GROWING)

_BUFFERS_SCHEMA = (
    "Tensor(a!) o, Tensor(b!) attn_logits, Tensor(c!) attn_lse, Tensor num_kv_splits, SymInt max_kv_splits,"
    " Tensor(g!)? lse_out, Tensor? gate, Tensor? gate_sinks, bool values_from_keys"
)
torch.library.define(
    add_op_namespace_prefix("decode"),
    f"(ScalarType out_dtype, bool batch_invariant, {OPERANDS_SCHEMA}) -> (Tensor, Tensor)",
)
torch.library.define(add_op_namespace_prefix("split_k"), f"({_BUFFERS_SCHEMA}, {OPERANDS_SCHEMA}) -> ()")
torch.library.define(
    add_op_namespace_prefix("lean"),
    f"({_BUFFERS_SCHEMA}, Tensor(d!) logs, Tensor(e!) records, Tensor(f!) outputs, Tensor locks, {OPERANDS_SCHEMA})"
    " -> ()",
)


@torch.library.register_fake(add_op_namespace_prefix("decode"))
def _fake_decode(out_dtype: torch.dtype, batch_invariant: bool, q: Tensor, k: Tensor, v: Tensor, *_: object) -> Any:
    return _outputs(q, v, out_dtype)


@torch.library.register_fake(add_op_namespace_prefix("split_k"))
@torch.library.register_fake(add_op_namespace_prefix("lean"))
def _return_nothing(*_: object) -> None:
    """Both ops only write to their arguments."""


@torch.library.impl(add_op_namespace_prefix("decode"), "default")
def _decode(out_dtype: torch.dtype, batch_invariant: bool, *operands: Any) -> tuple[Tensor, Tensor]:
    return DECODE.run(Decode._make((*Operands(*operands).as_given(), batch_invariant, out_dtype, True)))


@torch.library.impl(add_op_namespace_prefix("split_k"), "default")
def _split_k(*arguments: Any) -> None:
    _run_forward(arguments[:9], NO_LEAN, arguments[9:])


@torch.library.impl(add_op_namespace_prefix("lean"), "default")
def _lean(*arguments: Any) -> None:
    _run_forward(arguments[:9], (True, *arguments[9:13]), arguments[13:])


def _run_forward(buffers: tuple, lean: tuple, operands: tuple) -> None:
    hints, is_grouped = (False, False, 1), True  # so that `values_from_keys` counts as it stands
    FORWARD.run(Forward._make((*Operands(*operands).as_given(), *buffers, *hints, is_grouped, *lean)))
