"""Layers for `kernels.kernelize`, under the names that Transformers gives its two functions."""

from typing import Any

from torch import Tensor, nn

from .dense import api


class causal_conv1d_fn(nn.Module):
    has_backward = True
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
        dilation: int = 1,
        **kwargs: Any,
    ) -> Any:
        return api.causal_conv1d_fn(hidden_states, weight, bias, activation, dilation, **kwargs)


class causal_conv1d_update(nn.Module):
    has_backward = False
    can_torch_compile = True

    def forward(
        self,
        hidden_states: Tensor,
        conv_state: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        activation: str | None = None,
    ) -> Tensor:
        return api.causal_conv1d_update(hidden_states, conv_state, weight, bias, activation)
