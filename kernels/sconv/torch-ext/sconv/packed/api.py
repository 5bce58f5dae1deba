"""The convolution over packed sequences: for prefill, extend and the verification of drafts, and for decode."""

from torch import Tensor

from .op import DECODE, PREFILL, Decode, Prefill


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
    return PREFILL(Prefill(x, weight, sconv_cache, cache_mask, safe_idx, cu, si, activation, use_residual, is_decode))


def fused_causal_conv1d_update_decode(
    x: Tensor,
    weight: Tensor,
    sconv_cache: Tensor,
    cache_indices: Tensor,
    cache_mask: Tensor,
    activation: str | None = None,
    use_residual: bool = True,
    track_mask: Tensor | None = None,
    track_indices: Tensor | None = None,
) -> Tensor:
    """`causal_conv1d` and `update_sconv_cache` in one launch, where row b of `x` [B, D] is sequence b's token.

    Args:
        cache_indices: int32 or int64 [>= B]. A padded row, marked -1, has a history of zero and writes no cache.
        cache_mask: bool [B] or [B, 1, 1]. Where it is false the history is zero, in the new window too.
        track_mask, track_indices: bool, and int32 or int64. Where `track_mask[b]` holds, the new window is also
            stored in slot `track_indices[b]`. They may end before B, and are not read for padded rows.

    Returns:
        Contiguous [B, D] in x's dtype.
    """
    return DECODE(
        Decode(x, weight, sconv_cache, cache_indices, cache_mask, activation, use_residual, track_mask, track_indices)
    )
