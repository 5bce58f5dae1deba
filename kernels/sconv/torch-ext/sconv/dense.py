"""The two functions that Transformers calls, on dense batches [B, D, L]."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided
from .operands import FLOATS, INDICES, check_weight, checked_count, is_silu
from .shared.dense import convolve_dense, differentiate_dense
from .shared.step import step


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    """Convolve each channel with its own past, from a history of zero. Differentiable once.

    Args:
        hidden_states: [B, D, L], with any strides.
        weight, bias: [D, W] and [D]. Each of the three may be bfloat16, float16 or float32.
        activation: None, "silu" or "swish".
        dilation: the distance between two taps.
        kwargs: `seq_idx`, int32 or int64 [B, L], keeps packed sequences apart: a token sees only tokens with its own
            number. The rest are ignored, since Transformers passes on all of a model's keywords.

    Returns:
        hidden_states' shape, dtype and order of dimensions in memory, computed in float32 and rounded once.
    """
    _check_operands(hidden_states, weight, bias)
    silu, dilation = is_silu(activation), checked_count("dilation", dilation, least=1)
    seq_idx = kwargs.get("seq_idx")
    if seq_idx is not None:
        batch, _, length = hidden_states.shape
        check_strided("seq_idx", seq_idx, (batch, length), INDICES, hidden_states.device)
    elif kwargs.get("cu_seqlens") is not None:
        raise ValueError("cu_seqlens cannot keep packed sequences apart without seq_idx, got seq_idx=None")
    return ops.convolve_dense.default(hidden_states, weight, bias, seq_idx, silu, dilation)


def causal_conv1d_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`causal_conv1d_fn` from the history in `conv_state` [B, D, S >= W - 1], which then holds the newest S inputs.

    It is meant for a few tokens at a time, and has no gradient.
    """
    _check_operands(hidden_states, weight, bias)
    silu = is_silu(activation)
    check_strided("conv_state", conv_state, (*hidden_states.shape[:2], "S"), FLOATS, hidden_states.device)
    if conv_state.shape[2] < weight.shape[1] - 1:
        shape = list(conv_state.shape)
        raise ValueError(f"conv_state must keep at least {weight.shape[1] - 1} inputs, got shape {shape}")
    y = torch.empty_like(hidden_states)
    ops.step.default(hidden_states, conv_state, weight, bias, y, silu)
    return y


def _check_operands(hidden_states: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_strided("hidden_states", hidden_states, ("B", "D", "L"), FLOATS)
    channels, device = hidden_states.shape[1], hidden_states.device
    check_weight(weight, channels, FLOATS, device)
    if bias is not None:
        check_strided("bias", bias, (channels,), FLOATS, device)


torch.library.define(
    add_op_namespace_prefix("step"),
    "(Tensor x, Tensor(a!) state, Tensor weight, Tensor? bias, Tensor(b!) y, bool silu) -> ()",
)
torch.library.impl(add_op_namespace_prefix("step"), "default", step)
torch.library.register_fake(add_op_namespace_prefix("step"), lambda *_: None)

_OPERANDS = "Tensor x, Tensor weight, Tensor? bias, Tensor? labels"

torch.library.define(add_op_namespace_prefix("convolve_dense"), f"({_OPERANDS}, bool silu, int dilation) -> Tensor")
torch.library.register_fake(add_op_namespace_prefix("convolve_dense"), lambda x, *_: torch.empty_like(x))


@torch.library.impl(add_op_namespace_prefix("convolve_dense"), "default")
def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor | None, silu: bool, dilation: int
) -> Tensor:
    y = torch.empty_like(x)
    convolve_dense(x, weight, bias, labels, y, silu, dilation)
    return y


torch.library.define(
    add_op_namespace_prefix("differentiate_dense"),
    f"({_OPERANDS}, Tensor grad, bool silu, int dilation) -> (Tensor, Tensor)",
)


@torch.library.register_fake(add_op_namespace_prefix("differentiate_dense"))
def _fake_gradients(x: Tensor, weight: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return torch.empty_like(x), x.new_empty((weight.shape[1] + 1, weight.shape[0]), dtype=torch.float32)


@torch.library.impl(add_op_namespace_prefix("differentiate_dense"), "default")
def _backward(
    x: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor | None, grad: Tensor, silu: bool, dilation: int
) -> tuple[Tensor, Tensor]:
    x_grad = torch.empty_like(x)
    return x_grad, differentiate_dense(x, weight, bias, labels, grad, x_grad, silu, dilation)


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    *operands, ctx.silu, ctx.dilation = inputs
    ctx.save_for_backward(*operands)


@once_differentiable
def _differentiate(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
    x, weight, bias, labels = ctx.saved_tensors
    x_grad, sums = ops.differentiate_dense.default(x, weight, bias, labels, grad, ctx.silu, ctx.dilation)
    return x_grad, sums[:-1].T.to(weight.dtype), None if bias is None else sums[-1].to(bias.dtype), None, None, None


torch.library.register_autograd(add_op_namespace_prefix("convolve_dense"), _differentiate, setup_context=_save)
