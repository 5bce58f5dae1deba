"""FlashAttention's call for a paged cache, and vLLM's."""

from torch import Tensor

from .call import Paged
from .op import PAGED
from .vllm_call import PagedForward
from .vllm_op import PAGED_FORWARD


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


def decode_attention_fwd_paged(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    lse: Tensor,
    req_to_token: Tensor,
    b_seq_len: Tensor,
    attn_logits: Tensor,
    num_kv_splits: int,
    sm_scale: float,
    page_size: int = 1,
    logit_cap: float = 0.0,
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    is_mla: bool = False,
    sliding_window: int | None = None,
) -> None:
    """vLLM's Triton `decode_attention_fwd`: attend one query token per request to its pages, into `o` and `lse`.

    Args:
        q: float16, bfloat16 or float32 [batch, heads, d].
        k_buffer, v_buffer: [pages, page_size, kv_heads, d] and [pages, page_size, kv_heads, d_v], or with the first two
            dimensions joined. Both are in q's dtype, or both in one FP8 dtype.
        o: [batch, heads, d_v], in q's dtype or float32. An empty request gives zeros.
        lse: contiguous float32 [batch, heads], for the natural log-sum-exp.
        req_to_token, b_seq_len: the block table [>= batch, pages for a request] and the lengths [>= batch], int32 or
            int64. Wrong values give wrong results, but reach no memory outside the caches.
        attn_logits: vLLM's scratch [>= batch, heads, num_kv_splits, d_v + 1], left as it is.
        num_kv_splits: 1 makes each request's bits independent of the rest of the batch. More runs Lean.
        k_scale, v_scale: floating-point tensors of one element, which multiply an FP8 cache and no other.
        is_mla: take the values from the first d_v channels of the keys, and so scale them by `k_scale`. With one query
            head for each KV head, `v_buffer` is read regardless.
        sliding_window: if positive, attend only to that many of a request's last tokens.
    """
    tensors = q, k_buffer, v_buffer, o, lse, req_to_token, b_seq_len, attn_logits
    fields = *tensors, num_kv_splits, sm_scale, page_size, logit_cap, k_scale, v_scale, is_mla, sliding_window
    PAGED_FORWARD(PagedForward(*fields))
