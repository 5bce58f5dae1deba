"""Ordinary attention, with separate values, over sequences that are laid end to end."""

import numbers

import torch
from torch import Tensor

from . import varlen_ops
from ._runtime import check_number, check_tensor
from .formats import PLAIN_DTYPES

_MOST_CHANNELS = 256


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
    """Attend each sequence's queries to its keys. Differentiable in q, k and v; `lse`'s gradient is discarded.

    Args:
        q: bfloat16 or float16 [total_q, h_q, d_qk], with at most 256 channels.
        k, v: [total_kv, h_kv, d_qk] and [total_kv, h_kv, d_v], in q's dtype. h_kv divides h_q.
        cu_seqlens_qo, cu_seqlens_kv: int32 [b + 1], where each sequence starts and the last one ends.
        max_seqlen_qo, max_seqlen_kv, is_varlen: ignored, since the lengths are read on the device.
        dropout_p: must be 0.
        softmax_scale: multiplies every dot product; d_qk ** -0.5 by default.
        causal: of n queries and m keys, query j sees the keys up to `m - n + j`.
        deterministic: ignored, since results and gradients always repeat bitwise.

    Returns:
        `(out, lse)`: [total_q, h_q, d_v] in q's dtype, and float32 [total_q, h_q] with strides (1, total_q).
        A query that sees no key, or belongs to no sequence, gets 0 and -inf.
    """
    check_tensor("q", q, ("total_q", "h_q", "d_qk"), PLAIN_DTYPES)
    _total_q, heads, head_dim = q.shape
    check_tensor("k", k, ("total_kv", "h_kv", head_dim), (q.dtype,), q.device)
    total_kv, kv_heads, _head_dim = k.shape
    check_tensor("v", v, (total_kv, kv_heads, "d_v"), (q.dtype,), q.device)
    for name, channels in (("q", head_dim), ("v", v.shape[2])):
        if not 1 <= channels <= _MOST_CHANNELS:
            raise ValueError(f"{name} must have 1 to {_MOST_CHANNELS} channels, got {channels}")
    if kv_heads < 1 or heads % kv_heads != 0:
        raise ValueError(f"k must have a number of heads that divides q's {heads}, got {kv_heads}")
    _check_offsets("cu_seqlens_qo", cu_seqlens_qo, q.device)
    check_tensor("cu_seqlens_kv", cu_seqlens_kv, cu_seqlens_qo.shape, (torch.int32,), q.device)
    if dropout_p != 0:
        raise ValueError(f"dropout_p must be 0, got {dropout_p!r}")
    scale = head_dim**-0.5 if softmax_scale is None else softmax_scale
    check_number("softmax_scale", scale)
    out, lse = varlen_ops.attend(q, k, v, cu_seqlens_qo, cu_seqlens_kv, float(scale), bool(causal))
    return out, lse.T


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
    q, k, v = _unpack("qkv", qkv, head_dim_qk, 2)
    _check_offsets("cu_seqlens", cu_seqlens, qkv.device)
    options = (dropout_p, softmax_scale, causal, deterministic, is_varlen)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *options)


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
    k, v = _unpack("kv", kv, head_dim_qk, 1)
    check_tensor("q", q, ("total_q", "h_q", head_dim_qk), (kv.dtype,), kv.device)
    options = (dropout_p, softmax_scale, causal, deterministic, is_varlen)
    return flash_attn_varlen_func(q, k, v, cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv, *options)


def _check_offsets(name: str, offsets: Tensor, device: torch.device) -> None:
    check_tensor(name, offsets, ("b + 1",), (torch.int32,), device)
    if offsets.shape[0] < 1:
        raise ValueError(f"{name} must have at least one entry, got none")


def _unpack(name: str, packed: Tensor, head_dim_qk: int, leading: int) -> tuple[Tensor, ...]:
    """Views of `leading` tensors of `head_dim_qk` channels, and of the values that follow them."""
    check_tensor(name, packed, ("tokens", "heads", "channels"), PLAIN_DTYPES)
    if not isinstance(head_dim_qk, (numbers.Integral, torch.SymInt)):
        raise TypeError(f"head_dim_qk must be an integer, got {head_dim_qk!r}")
    value_dim = packed.shape[2] - leading * head_dim_qk
    if not (1 <= head_dim_qk <= _MOST_CHANNELS and 1 <= value_dim <= _MOST_CHANNELS):
        raise ValueError(
            f"head_dim_qk must cut {name}'s {packed.shape[2]} channels into parts of 1 to {_MOST_CHANNELS}, "
            f"got {head_dim_qk}"
        )
    return packed.split([head_dim_qk] * leading + [value_dim], dim=2)
