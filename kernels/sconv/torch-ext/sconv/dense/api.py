"""The two functions that Transformers calls."""

from typing import Any

from torch import Tensor

from .calls import Convolve, Step
from .op import CONVOLVE, STEP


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
    seq_idx = kwargs.get("seq_idx")
    if seq_idx is None and kwargs.get("cu_seqlens") is not None:
        raise ValueError("cu_seqlens cannot keep packed sequences apart without seq_idx, got seq_idx=None")
    return CONVOLVE(Convolve(hidden_states, weight, bias, seq_idx, activation, dilation))


def causal_conv1d_update(
    hidden_states: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None = None, activation: str | None = None
) -> Tensor:
    """`causal_conv1d_fn` from the history in `conv_state` [B, D, S >= W - 1], which then holds the newest S inputs.

    It is meant for a few tokens at a time, and has no gradient.
    """
    return STEP(Step(hidden_states, conv_state, weight, bias, activation))
