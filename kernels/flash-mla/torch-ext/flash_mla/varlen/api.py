"""The public functions of variable-length attention."""

from torch import Tensor

from .arguments import KvPacked, QkvPacked, Separate
from .op import KV_PACKED, QKV_PACKED, SEPARATE


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Attend each sequence's queries to its keys. `out` and `lse` are differentiable in q, k and v.

    Args:
        q: bfloat16 or float16 [total_q, h_q, d_qk], with at most 256 channels.
        k, v: [total_kv, h_kv, d_qk] and [total_kv, h_kv, d_v], in q's dtype. h_kv divides h_q.
        cu_seqlens_qo, cu_seqlens_kv: int32 [b + 1], where each sequence starts and the last one ends.
        max_seqlen_qo, max_seqlen_kv, is_varlen: ignored, since the lengths are read on the device.
        dropout_p: must be 0.
        softmax_scale: multiplies every dot product, and must be finite; d_qk ** -0.5 by default.
        causal: of n queries and m keys, query j sees the keys up to `m - n + j`.
        deterministic: ignored, since results and gradients always repeat bitwise.

    Returns:
        `(out, lse)`: [total_q, h_q, d_v] in q's dtype, and float32 [total_q, h_q] with strides (1, total_q).
        A query that sees no key, or belongs to no sequence, gets 0 and -inf.
    """
    options = (softmax_scale, causal, dropout_p, deterministic, is_varlen)
    return SEPARATE(Separate(q, k, v, cu_seqlens_qo, cu_seqlens_kv, *options))


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func`, with q, k and v joined along the last dimension of [total, h, 2 * d_qk + d_v]."""
    options = (softmax_scale, causal, dropout_p, deterministic, is_varlen)
    return QKV_PACKED(QkvPacked(qkv, cu_seqlens, head_dim_qk, *options))


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func`, with k and v joined along the last dimension of [total_kv, h_kv, d_qk + d_v]."""
    options = (softmax_scale, causal, dropout_p, deterministic, is_varlen)
    return KV_PACKED(KvPacked(q, kv, cu_seqlens_qo, cu_seqlens_kv, head_dim_qk, *options))
