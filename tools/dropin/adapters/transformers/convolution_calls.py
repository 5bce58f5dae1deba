"""What a patched layer calls in place of Transformers' two convolution functions.

They hold no state, and are plain functions of a module, since `kernels` pickles a wrapper's `forward` by name.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...cached import load
from ..fallback import note_fallback, wrong_device

sconv = load("sconv")

_DTYPES = (torch.bfloat16, torch.float16, torch.float32)


def causal_conv1d_fn(
    wrapper: nn.Module,
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Tensor:
    # The keywords are all of the model's. Transformers' convolution heeds only `seq_idx`. sconv would also heed
    # `cu_seq_lens_q`, and so change what the model computes.
    seq_idx = kwargs.get("seq_idx")
    reason = _unserved_call(activation, hidden_states, weight, bias)
    if seq_idx is None and kwargs.get("cu_seqlens") is not None:
        reason = "it was given cu_seqlens without seq_idx"
    if reason:
        note_fallback("a convolution", reason)
        return _stock(wrapper, hidden_states, weight, bias, activation=activation, dilation=dilation, **kwargs)
    if seq_idx is None:
        return sconv.causal_conv1d_fn(hidden_states, weight, bias, activation, dilation)
    return sconv.causal_conv1d_fn(hidden_states, weight, bias, activation, dilation, seq_idx=seq_idx)


def causal_conv1d_update(
    wrapper: nn.Module,
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
) -> Tensor:
    tensors = hidden_states, weight, bias, conv_state
    reason = _unserved_call(activation, *tensors)
    if torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors):
        reason = reason or "sconv's decoding step has no gradient; decode under torch.no_grad()"
    if reason:
        note_fallback("a convolution", reason)
        return _stock(wrapper, hidden_states, conv_state, weight, bias, activation=activation)
    return sconv.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)


def unserved_form(width: int, activation: str | None) -> str | None:
    if not 2 <= width <= 8:
        return f"sconv takes widths from 2 to 8, not {width}"
    if activation not in (None, "silu", "swish"):
        return f"sconv's only activation is SiLU, not {activation!r}"
    return None


def _unserved_call(activation: str | None, hidden_states: Tensor, weight: Tensor, *others: Tensor | None) -> str | None:
    for tensor in (hidden_states, weight, *others):
        if tensor is not None and tensor.dtype not in _DTYPES:
            return f"sconv does not take {tensor.dtype}"
    if hasattr(weight, "device_mesh"):
        return "its weight is a distributed tensor"
    return wrong_device(hidden_states) or unserved_form(weight.shape[-1], activation)


def _stock(wrapper: nn.Module, *args: Any, **kwargs: Any) -> Tensor:
    """Through a new wrapper. Under `torch.compile` the given one is the global, which would call back here."""
    return type(wrapper)().forward(*args, **kwargs)
