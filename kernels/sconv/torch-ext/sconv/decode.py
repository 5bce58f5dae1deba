"""The convolution of one new token for each sequence, with its cache update."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix, ops
from ._runtime import check_strided
from .operands import BOOL, INDICES, check_cache_mask, check_convolution, check_covers, is_silu
from .shared.decode import decode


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
    check_convolution(x, weight, sconv_cache)
    silu, device, batch = is_silu(activation), x.device, x.shape[0]
    check_covers("cache_indices", cache_indices, batch, INDICES, device)
    check_cache_mask(cache_mask, batch, device)
    if track_mask is None:
        track_indices = None
    else:
        check_strided("track_mask", track_mask, ("rows",), BOOL, device)
        check_strided("track_indices", track_indices, ("rows",), INDICES, device)
    y = x.new_empty(x.shape)
    ops.decode.default(
        x, weight, sconv_cache, cache_indices, cache_mask, track_mask, track_indices, y, silu, bool(use_residual)
    )
    return y


torch.library.define(
    add_op_namespace_prefix("decode"),
    "(Tensor x, Tensor weight, Tensor(a!) cache, Tensor slots, Tensor cache_mask, Tensor? track_mask, "
    "Tensor? track_slots, Tensor(b!) y, bool silu, bool residual) -> ()",
)
torch.library.impl(add_op_namespace_prefix("decode"), "default", decode)
torch.library.register_fake(add_op_namespace_prefix("decode"), lambda *_: None)
