"""The experts' call: its checks, its plan and its registered op."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from .._ops import add_op_namespace_prefix, ops
from .._runtime import AnyTensor, Operand, Operation, Paths, Plan, check_integer, check_number, check_strided
from ..layouts import BLOCK, SfLayout, scale_shape
from ..operands import (
    CODE_DTYPES,
    FLOATS,
    HALVES,
    SCALE_DTYPES,
    as_bytes,
    check_depth,
    check_option,
    with_adjacent_columns,
)
from ..product.scratch import Scratch
from .gradients import differentiate
from .layer import Layer, Projection

ACTIVATIONS = ("silu", "gelu_tanh", "relu2")

_PATHS = Paths(__package__, "hopper", "ampere", "portable")
_MOST_EXPERTS = 2**20


class Experts(NamedTuple):
    x: AnyTensor
    topk_ids: AnyTensor
    topk_weights: AnyTensor
    up_codes: AnyTensor
    up_scales: AnyTensor
    up_alpha: AnyTensor
    down_codes: AnyTensor
    down_scales: AnyTensor
    down_alpha: AnyTensor
    activation: str
    limit: float | None
    first_expert: int
    total_experts: int | None
    holds_bits: bool  # the alphas are float32 kept as int32, as in a layer


def check_activation(activation: str, limit: float | None) -> None:
    check_option("activation", activation, ACTIVATIONS)
    if limit is not None:
        check_number("limit", limit)
        if not limit > 0:
            raise ValueError(f"limit must be positive, got {limit}")


def _check_weights(call: Experts, name: str, shape: tuple[Any, ...], dtypes: tuple[torch.dtype, ...]) -> None:
    tensor = getattr(call, name)
    check_strided(name, tensor, shape, dtypes, call.x.device)
    if not tensor.is_contiguous():
        raise ValueError(f"{name} must be contiguous, got strides {tensor.stride()}")


def _check_projections(call: Experts) -> None:
    hidden, factors = call.x.shape[1], (torch.int32 if call.holds_bits else torch.float32,)
    _check_weights(call, "down_codes", ("E", "H", "I / 2"), CODE_DTYPES)
    if call.down_codes.shape[1] != hidden:
        wanted = f"[T, {call.down_codes.shape[1]}] to suit down_codes {list(call.down_codes.shape)}"
        raise ValueError(f"x must have shape {wanted}, got {list(call.x.shape)}")
    experts, inner = call.down_codes.shape[0], 2 * call.down_codes.shape[2]
    check_depth("down_codes", inner)
    _check_weights(call, "down_alpha", (experts, 1), factors)
    _check_weights(call, "up_alpha", (experts, "1 or 2"), factors)
    if call.up_alpha.shape[1] not in (1, 2):
        raise ValueError(f"up_alpha must have shape [{experts}, 1 or 2], got {list(call.up_alpha.shape)}")
    columns = call.up_alpha.shape[1] * inner
    _check_weights(call, "up_codes", (experts, columns, hidden // 2), CODE_DTYPES)
    for name, rows, depth in (("up_scales", columns, hidden), ("down_scales", hidden, inner)):
        _check_weights(call, name, (experts, *scale_shape(rows, depth // BLOCK, SfLayout.layout_128x4)), SCALE_DTYPES)


def _check(call: Experts) -> None:
    x = call.x
    check_strided("x", x, ("T", "H"), HALVES)
    check_depth("x", x.shape[1])
    check_strided("topk_ids", call.topk_ids, (x.shape[0], "k"), (torch.int32, torch.int64), x.device)
    check_strided("topk_weights", call.topk_weights, call.topk_ids.shape, FLOATS, x.device)
    _check_projections(call)
    check_activation(call.activation, call.limit)
    check_integer("first_expert", call.first_expert, 0)
    end = int(call.first_expert) + call.down_codes.shape[0]
    if end > _MOST_EXPERTS:
        raise ValueError(f"first_expert must leave every id under {_MOST_EXPERTS}, got {call.first_expert}")
    if call.total_experts is not None:
        check_integer("total_experts", call.total_experts, end)


def _projection(codes: Operand, scales: Operand, alpha: Operand, *ending: Any) -> Projection:
    return Projection(as_bytes(codes), as_bytes(scales), alpha.view(torch.float32), *ending)


def _plan(plan: Plan, call: Experts) -> Operand:
    _check(call)
    out = plan.empty(call.x.shape, call.x.dtype)
    if out.numel() == 0:
        return out
    if call.topk_ids.shape[1] == 0 or call.down_codes.numel() == 0:
        plan.call(Tensor.zero_, out)
        return out
    limit = None if call.limit is None else float(call.limit)
    up = _projection(call.up_codes, call.up_scales, call.up_alpha, call.activation, limit)
    down = _projection(call.down_codes, call.down_scales, call.down_alpha)
    total = call.total_experts or int(call.first_expert) + call.down_codes.shape[0]
    tokens = with_adjacent_columns(call.x), call.topk_ids.contiguous(), call.topk_weights.contiguous()
    _PATHS.build(plan, Layer(*tokens, up, down, int(call.first_expert), int(total), out, Scratch(plan)))
    return out


def _trace(call: Experts) -> Tensor:
    _check(call)
    names = ("up_codes", "up_scales", "down_codes", "down_scales")
    weights = {name: as_bytes(getattr(call, name)) for name in names}
    return ops.experts.default(
        *call._replace(**weights, up_alpha=call.up_alpha.detach(), down_alpha=call.down_alpha.detach())
    )


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    call = Experts(*inputs)
    ctx.save_for_backward(*call[: Experts._fields.index("activation")])
    ctx.options = call.activation, call.limit, call.first_expert


@once_differentiable
def _gradients(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, ids, mix, *weights = (tensor.detach() for tensor in ctx.saved_tensors)
    of_x, of_mix = ops.experts_backward.default(grad, x, ids, mix, weights, *ctx.options)
    return of_x, None, of_mix, *[None] * (len(Experts._fields) - 3)


EXPERTS = Operation(Experts, _plan, _trace, growing=("x", "topk_ids", "topk_weights"))

torch.library.define(
    add_op_namespace_prefix("experts"),
    "(Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor up_codes, Tensor up_scales, Tensor up_alpha, "
    "Tensor down_codes, Tensor down_scales, Tensor down_alpha, str activation, float? limit, SymInt first_expert, "
    "SymInt? total_experts, bool holds_bits) -> Tensor",
)
torch.library.impl(add_op_namespace_prefix("experts"), "default", lambda *call: EXPERTS.run(Experts(*call)))
torch.library.register_fake(add_op_namespace_prefix("experts"), lambda x, *_: x.new_empty(x.shape))
torch.library.register_autograd(add_op_namespace_prefix("experts"), _gradients, setup_context=_save)

torch.library.define(
    add_op_namespace_prefix("experts_backward"),
    "(Tensor grad, Tensor x, Tensor topk_ids, Tensor topk_weights, Tensor[] weights, str activation, float? limit, "
    "SymInt first_expert) -> (Tensor, Tensor)",
)
torch.library.impl(add_op_namespace_prefix("experts_backward"), "default", differentiate)
torch.library.register_fake(
    add_op_namespace_prefix("experts_backward"),
    lambda grad, x, ids, mix, *_: (x.new_empty(x.shape), mix.new_empty(mix.shape)),
)
