"""The keywords of `causal_conv1d_fn`: the causal-conv1d package's states, and Transformers' packed batches."""

from typing import Any

import torch
from torch import Tensor

from .._runtime import UnsupportedTypeError, check_strided, checked_flag
from .._runtime.operation import REHEARSED
from ..operands import FLOATS, INDICES
from .calls import Convolve, checked_convolve, states_shape
from .op import CONVOLVE

# What other libraries' convolutions take -> what does that here. To ignore one would give a wrong result.
_FOREIGN = {
    "query_start_loc": "seq_idx or cu_seq_lens_q",
    "initial_state": "initial_states",
    "initial_conv_state": "initial_states",
    "has_initial_state": "initial_states",
    "has_initial_states": "initial_states",
    "output_final_state": "return_final_states",
    "output_final_states": "return_final_states",
    "return_final_state": "return_final_states",
    "final_state": "final_states_out",
    "final_states": "final_states_out",
    "final_state_out": "final_states_out",
    "conv_state": "causal_conv1d_update",
    "conv_states": "causal_conv1d_update",
    "cache_indices": "causal_conv1d_update",
    "cache_seqlens": "causal_conv1d_update",
    "conv_state_indices": "causal_conv1d_update",
    "num_accepted_tokens": "causal_conv1d_update",
    "out": "the returned tensor",
    "residual": "an addition to the result",
    "use_residual": "an addition to the result",
}

# Attention's names for a packing. Models pass them on, which is harmless only beside a packing that is honoured.
_OTHER_PACKINGS = frozenset(
    ("cu_seqlens", "cu_seqlens_q", "cu_seqlens_k", "cu_seqlens_kv", "cu_seq_lens", "cu_seq_lens_k")
)


def convolve_with(call: Convolve, keywords: dict[str, Any]) -> Any:
    labels, starts = keywords.get("seq_idx"), keywords.get("cu_seq_lens_q")
    is_packed = labels is not None or starts is not None
    for name, value in keywords.items():
        if value is None or value is False:
            continue
        if name in _FOREIGN:
            got = type(value).__name__
            raise UnsupportedTypeError(f"{name} is not supported, got a {got}; use {_FOREIGN[name]} instead")
        if not is_packed and name in _OTHER_PACKINGS:
            raise ValueError(f"{name} cannot keep packed sequences apart without seq_idx or cu_seq_lens_q, got neither")
    history, out = keywords.get("initial_states"), keywords.get("final_states_out")
    wants_final = checked_flag("return_final_states", keywords.get("return_final_states", False))
    if is_packed and (wants_final or history is not None):
        packing = "cu_seq_lens_q" if labels is None else "seq_idx"
        states = "return_final_states" if history is None else "initial_states"
        raise ValueError(f"{states} needs one sequence in each row, got {packing} too")
    if out is not None and not wants_final:
        raise ValueError("final_states_out is filled only with return_final_states=True, got False")

    if labels is None and starts is not None:
        labels = _labels(checked_convolve(call).x, starts)
    if out is not None and out is history and isinstance(out, Tensor) and torch.is_grad_enabled():
        history = history.clone()  # which the gradients need after `out` has been overwritten
    call = Convolve(call.x, call.weight, call.bias, labels, history, call.activation, call.dilation)
    if not wants_final:
        return CONVOLVE(call)
    call = checked_convolve(call)
    if out is not None:
        check_strided("final_states_out", out, states_shape(call), FLOATS, call.x.device)
    return CONVOLVE(call), _final_states(call, out)


def _labels(x: Tensor, starts: Tensor) -> Tensor:
    """Each token's sequence. `starts` runs through the rows, one after another.

    Transformers puts its cache's columns in front of each row, and does not count them. They join its first sequence.
    """
    check_strided("cu_seq_lens_q", starts, ("sequences + 1",), INDICES, x.device)
    if starts.shape[0] == 0:
        raise ValueError("cu_seq_lens_q must start with 0, got shape [0]")
    batch, _, length = x.shape
    counted = starts[-1:] // max(batch, 1)
    columns = (torch.arange(-length, 0, device=x.device) + counted).clamp(min=0)
    tokens = torch.arange(batch, device=x.device)[:, None] * counted + columns
    return torch.searchsorted(starts.contiguous(), tokens, right=True, out_int32=True)


def _final_states(call: Convolve, out: Tensor | None) -> Tensor:
    """A copy of a few columns, which torch differentiates."""
    (batch, channels, kept), length = states_shape(call), call.x.shape[2]
    if out is None:
        out = call.x.new_empty((batch, kept, channels)).mT
    elif not torch.compiler.is_compiling() and REHEARSED.get() is not None:
        return out
    if length >= kept:
        return out.copy_(call.x[..., length - kept :])
    older = call.x.new_zeros((batch, channels, kept)) if call.history is None else call.history
    return out.copy_(torch.cat([older[..., length:], call.x], 2))
