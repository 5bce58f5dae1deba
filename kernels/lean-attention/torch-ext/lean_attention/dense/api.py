"""Decode attention over the caches that models keep."""

import torch
from torch import Tensor

from .._runtime import INTERPRETED
from ..limits import FLOATS, LARGEST_HEAD_SIZE, MASK_DTYPES, MOST_TOKENS
from .op import DENSE, DenseDecode


def decode_attention_dense(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    mask: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    logit_cap: float = 0.0,
    sinks: Tensor | None = None,
) -> Tensor:
    """Attend a few query tokens of each sequence to its cache. Each query token reads the whole cache.

    See `decode_attention` for `sm_scale`, `logit_cap` and `sinks`.

    Args:
        q: float16, bfloat16 or float32 [batch, heads, queries, d].
        k_cache, v_cache: [batch, kv_heads, tokens, d] and [batch, kv_heads, tokens, d_v], in q's dtype.
        mask: [batch or 1, heads or 1, queries or 1, tokens], with any strides. If bool, it is True for the tokens that
            a query sees. If floating-point, it is added to the scores after the cap, and a value below -2**100 counts
            as -inf. Nothing is causal but for the mask.

    Returns:
        [batch, queries, heads, d_v], which is zero for a query that sees no token.
    """
    return DENSE(DenseDecode(q, k_cache, v_cache, mask, sm_scale, logit_cap, sinks))


def dense_decode_declines(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, mask: Tensor | None = None, sinks: Tensor | None = None
) -> str | None:
    """Why `decode_attention_dense` cannot take tensors that torch's own attention takes, or None if it can."""
    if not (q.is_cuda or (INTERPRETED and q.is_cpu)):
        return f"its input is on {q.device.type}"
    dtype = q.dtype
    if dtype not in FLOATS or k_cache.dtype != dtype or v_cache.dtype != dtype:
        return f"its queries, keys and values are {dtype}, {k_cache.dtype} and {v_cache.dtype}"
    if torch.is_grad_enabled() and any(x is not None and x.requires_grad for x in (q, k_cache, v_cache, mask, sinks)):
        return "it needs gradients"
    batch, _, queries, head_size = q.shape
    sequences, kv_heads, tokens, _ = k_cache.shape
    value_sequences, value_heads, _, value_size = v_cache.shape
    if sequences != batch or value_sequences != batch or value_heads != kv_heads:
        return "its queries, keys and values are broadcast against each other"
    if head_size > LARGEST_HEAD_SIZE or value_size > LARGEST_HEAD_SIZE or batch * queries * tokens > MOST_TOKENS:
        return f"it has heads wider than {LARGEST_HEAD_SIZE}, or 2**31 pairs of a query and a key"
    if q.stride(3) != 1 or k_cache.stride(3) != 1 or v_cache.stride(3) != 1:
        return "its queries, keys or values are not contiguous in their last dimension"
    if mask is not None and (mask.dtype not in MASK_DTYPES or mask.ndim != 4 or mask.shape[3] != tokens):
        return "its mask is not bool or floating-point, with four dimensions and an entry for each key"
    return None
