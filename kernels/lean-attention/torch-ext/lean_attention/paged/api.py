"""FlashAttention's call for a paged cache."""

from torch import Tensor

from .call import Paged
from .op import PAGED


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    *,
    cache_seqlens: Tensor,
    block_table: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    s_aux: Tensor | None = None,
    return_softmax_lse: bool = False,
) -> Tensor | tuple[Tensor, Tensor]:
    """Append `k` and `v` to each sequence's pages, and attend its query tokens, which count as its last, to them.

    Args:
        q: float16, bfloat16 or float32 [batch, queries, heads, d]. Each query token reads the cache for itself.
        k_cache, v_cache: [pages, page_size, kv_heads, d] and [pages, page_size, kv_heads, d_v], in q's dtype.
        k, v: [batch, new, kv_heads, d] and [batch, new, kv_heads, d_v], or both None.
        cache_seqlens: int32 [batch], the lengths without `k` and `v`. It is not changed. A negative one marks a row
            of padding, which appends nothing and gives zeros.
        block_table: int32 [batch, pages for a sequence]. Neither it nor the lengths are checked. Wrong ones give wrong
            results, but reach no memory outside the caches.
        softmax_scale: multiplies every dot product; d ** -0.5 by default.
        causal: hide the tokens after each query.
        window_size: how many tokens before and after itself a query sees, or -1 for all.
        softcap: if positive, a score s becomes `softcap * tanh(s / softcap)`.
        s_aux: [heads], the sinks of `decode_attention`.
        return_softmax_lse: also return the log-sum-exp, float32 [batch, heads, queries], the sink included.

    Returns:
        [batch, queries, heads, d_v], which is zero for a query that sees no token.
    """
    if not isinstance(window_size, (tuple, list)) or len(window_size) != 2:
        raise TypeError(f"window_size must be a pair of integers, got {window_size!r}")
    tensors = q, k_cache, v_cache, k, v, cache_seqlens, block_table
    fields = *tensors, softmax_scale, causal, *window_size, softcap, s_aux, return_softmax_lse
    return PAGED(Paged(*fields))
