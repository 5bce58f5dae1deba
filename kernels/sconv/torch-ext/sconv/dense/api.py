"""The two functions that Transformers calls."""

from typing import Any

from torch import Tensor

from .calls import Convolve, Step
from .keywords import convolve_with
from .op import CONVOLVE, STEP


def causal_conv1d_fn(
    hidden_states: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    dilation: int = 1,
    **kwargs: Any,
) -> Any:
    """Convolve each channel with its own past, by default from a history of zero. Differentiable once.

    Args:
        hidden_states: [B, D, L], with any strides.
        weight, bias: [D, W] and [D]. Each of the three may be bfloat16, float16 or float32.
        activation: None, "silu" or "swish".
        dilation: the distance between two taps.

    Keyword Args:
        seq_idx: int32 or int64 [B, L]. It keeps packed sequences apart: a token sees only tokens with its own number.
        cu_seq_lens_q: int32 or int64, the running total of their lengths from 0, which serves if `seq_idx` is None.
        initial_states: [B, D, (W - 1) * dilation], the inputs before the first. Not for packed sequences.
        return_final_states: also return the newest inputs, as the next call's `initial_states`.
        final_states_out: the tensor to fill with those, and return.

    Other libraries' keywords for states or packing are refused. The rest are accepted, since Transformers passes on all
    of a model's keywords.

    Returns:
        hidden_states' shape, dtype and order of dimensions in memory, computed in float32 and rounded once.
    """
    call = Convolve(hidden_states, weight, bias, None, None, activation, dilation)
    return convolve_with(call, kwargs) if kwargs else CONVOLVE(call)


def causal_conv1d_update(
    hidden_states: Tensor,
    conv_state: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    activation: str | None = None,
    cache_seqlens: Tensor | None = None,
    conv_state_indices: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d_fn` from the history in `conv_state` [B, D, S >= W - 1], which then holds the newest S inputs.

    It is meant for a few tokens at a time, and has no gradient.

    Args:
        cache_seqlens: int32 or int64 [B], the inputs that each row has seen. It makes the state a ring, in which input
            i lies in column `i % S`. The caller advances it.
        conv_state_indices: int32 or int64 [B], each row's own slot in `conv_state` [slots, D, S]. A padded row, marked
            -1, gives zeros and writes no state.
    """
    return STEP(Step(hidden_states, conv_state, weight, bias, activation, cache_seqlens, conv_state_indices))
