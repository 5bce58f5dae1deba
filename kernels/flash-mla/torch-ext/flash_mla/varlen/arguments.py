"""The arguments of each public function, and the checks that make a `Call` of them."""

from typing import Any, NamedTuple

import torch

from .._runtime import AnyTensor, check_integer, check_tensor, checked_flag, is_tensor
from ..cache.formats import PLAIN_DTYPES
from ..scale import checked_scale
from .calls import Call

_MOST_CHANNELS = 256


class Separate(NamedTuple):
    q: AnyTensor
    k: AnyTensor
    v: AnyTensor
    cu_seqlens_qo: AnyTensor
    cu_seqlens_kv: AnyTensor
    softmax_scale: Any
    causal: Any
    dropout_p: Any = 0.0
    deterministic: Any = False
    is_varlen: Any = True

    def checked(self) -> Call:
        q, k, v = self.q, self.k, self.v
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
        _check_offsets("cu_seqlens_qo", self.cu_seqlens_qo, q.device)
        check_tensor("cu_seqlens_kv", self.cu_seqlens_kv, self.cu_seqlens_qo.shape, (torch.int32,), q.device)
        if (is_tensor(self.dropout_p) and self.dropout_p.numel() != 1) or self.dropout_p != 0:
            raise ValueError(f"dropout_p must be 0, got {self.dropout_p!r}")
        scale = head_dim**-0.5 if self.softmax_scale is None else checked_scale("softmax_scale", self.softmax_scale)
        causal = checked_flag("causal", self.causal)
        # Neither can change the result, but a tensor here is an argument in the wrong place.
        checked_flag("deterministic", self.deterministic)
        checked_flag("is_varlen", self.is_varlen)
        return Call(q, k, v, self.cu_seqlens_qo, self.cu_seqlens_kv, scale, causal)


class QkvPacked(NamedTuple):
    qkv: AnyTensor
    cu_seqlens: AnyTensor
    head_dim_qk: Any
    softmax_scale: Any
    causal: Any
    dropout_p: Any
    deterministic: Any
    is_varlen: Any

    def checked(self) -> Call:
        qkv, cu_seqlens, head_dim_qk, *options = self
        q, k, v = _unpack("qkv", qkv, head_dim_qk, 2)
        _check_offsets("cu_seqlens", cu_seqlens, qkv.device)
        return Separate(q, k, v, cu_seqlens, cu_seqlens, *options).checked()


class KvPacked(NamedTuple):
    q: AnyTensor
    kv: AnyTensor
    cu_seqlens_qo: AnyTensor
    cu_seqlens_kv: AnyTensor
    head_dim_qk: Any
    softmax_scale: Any
    causal: Any
    dropout_p: Any
    deterministic: Any
    is_varlen: Any

    def checked(self) -> Call:
        q, kv, cu_seqlens_qo, cu_seqlens_kv, head_dim_qk, *options = self
        k, v = _unpack("kv", kv, head_dim_qk, 1)
        check_tensor("q", q, ("total_q", "h_q", head_dim_qk), (kv.dtype,), kv.device)
        return Separate(q, k, v, cu_seqlens_qo, cu_seqlens_kv, *options).checked()


def _check_offsets(name: str, offsets: AnyTensor, device: torch.device) -> None:
    check_tensor(name, offsets, ("b + 1",), (torch.int32,), device)
    if offsets.shape[0] < 1:
        raise ValueError(f"{name} must have at least one entry, got none")


def _unpack(name: str, joined: AnyTensor, head_dim_qk: int, leading: int) -> tuple[AnyTensor, ...]:
    """Views of `leading` tensors of `head_dim_qk` channels, and of the values that follow them."""
    check_tensor(name, joined, ("tokens", "heads", "channels"), PLAIN_DTYPES)
    check_integer("head_dim_qk", head_dim_qk)
    key_dim = int(head_dim_qk)  # it may be numpy's
    value_dim = joined.shape[2] - leading * key_dim
    if not (1 <= key_dim <= _MOST_CHANNELS and 1 <= value_dim <= _MOST_CHANNELS):
        raise ValueError(
            f"head_dim_qk must cut {name}'s {joined.shape[2]} channels into parts of 1 to {_MOST_CHANNELS}, "
            f"got {head_dim_qk}"
        )
    return joined.split([key_dim] * leading + [value_dim], dim=2)
