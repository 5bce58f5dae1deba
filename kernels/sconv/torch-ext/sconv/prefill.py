"""The convolution over packed sequences, for prefill, extend and the verification of drafts."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided
from .operands import INDICES, check_cache_mask, check_convolution, is_silu
from .shared.prefill import convolve_packed


def causal_conv1d(
    x: Tensor,
    weight: Tensor,
    sconv_cache: Tensor,
    cache_mask: Tensor,
    safe_idx: Tensor,
    cu: Tensor,
    si: Tensor,
    activation: str | None = None,
    use_residual: bool = True,
    is_decode: bool = False,
) -> Tensor:
    """Convolve each channel of each sequence with its own past. The cache is only read.

    Args:
        x: bfloat16, float16 or float32 [T, D], the sequences end to end.
        weight: [D, W] in x's dtype. The last column multiplies the current token.
        sconv_cache: [slots, W - 1, D] in x's dtype, the inputs before each sequence, oldest first.
        cache_mask, safe_idx, cu, si: a step's `meta`. Where the mask is false, the history is zero.
        activation: None, "silu" or "swish".
        use_residual: add `x` after the activation.
        is_decode: ignore the mask, so that padding reads slot 0.

    Returns:
        Contiguous [T, D] in x's dtype, computed in float32 and rounded once.
    """
    check_convolution(x, weight, sconv_cache)
    silu, device, tokens = is_silu(activation), x.device, x.shape[0]
    check_strided("safe_idx", safe_idx, ("B",), INDICES, device)
    batch = safe_idx.shape[0]
    if batch == 0 and tokens > 0:
        raise ValueError(f"safe_idx must have a sequence for the {tokens} tokens of x, got shape [0]")
    check_cache_mask(cache_mask, batch, device)
    check_strided("cu", cu, (batch + 1,), INDICES, device)
    check_strided("si", si, (tokens,), INDICES, device)
    y = x.new_empty(x.shape)
    mask = None if is_decode else cache_mask
    ops.convolve_packed.default(x, weight, sconv_cache, mask, safe_idx, cu, si, y, silu, bool(use_residual))
    return y


torch.library.define(
    add_op_namespace_prefix("convolve_packed"),
    "(Tensor x, Tensor weight, Tensor cache, Tensor? cache_mask, Tensor slots, Tensor starts, Tensor owners, "
    "Tensor(a!) y, bool silu, bool residual) -> ()",
)
torch.library.impl(add_op_namespace_prefix("convolve_packed"), "default", convolve_packed)
torch.library.register_fake(add_op_namespace_prefix("convolve_packed"), lambda *_: None)
