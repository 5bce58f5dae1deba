"""Sparse decode: attention over chosen slots of one or two paged caches."""

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix
from ._runtime import check_tensor
from .attention import attend
from .formats import CACHE_DTYPES, allocate_decode_outputs, cache_bytes, check_plain_cache
from .scope import KeyScope


def check_scope(
    names: tuple[str, str, str], q: Tensor, cache: Tensor, indices: Tensor, lengths: Tensor | None, is_fp8: bool
) -> Tensor:
    """Check one cache with its indices and lengths, and return the cache, as uint8 if it is FP8."""
    cache_name, indices_name, lengths_name = names
    batch, s_q, _heads, _head_dim = q.shape
    check_tensor(indices_name, indices, (batch, s_q, "topk"), (torch.int32,), q.device)
    if lengths is not None:
        check_tensor(lengths_name, lengths, (batch,), (torch.int32,), q.device)
    if is_fp8:
        return cache_bytes(cache_name, cache, q)
    if isinstance(cache, Tensor) and cache.dtype in CACHE_DTYPES:
        raise ValueError(f"is_fp8_kvcache must be True when {cache_name} is {cache.dtype}, got {is_fp8!r}")
    check_plain_cache(cache_name, cache, q, 1)
    return cache


torch.library.define(
    add_op_namespace_prefix("sparse_decode"),
    "(Tensor q, Tensor cache, Tensor indices, Tensor? lengths,"
    " Tensor? extra_cache, Tensor? extra_indices, Tensor? extra_lengths, float scale, Tensor? sink,"
    " bool batch_invariant) -> (Tensor, Tensor)",
)
torch.library.register_fake(add_op_namespace_prefix("sparse_decode"), allocate_decode_outputs)


@torch.library.impl(add_op_namespace_prefix("sparse_decode"), "default")
def _sparse_decode(
    q: Tensor,
    cache: Tensor,
    indices: Tensor,
    lengths: Tensor | None,
    extra_cache: Tensor | None,
    extra_indices: Tensor | None,
    extra_lengths: Tensor | None,
    scale: float,
    sink: Tensor | None,
    batch_invariant: bool,
) -> tuple[Tensor, Tensor]:
    out, lse = allocate_decode_outputs(q)
    scopes: tuple[KeyScope, ...] = (KeyScope(cache, indices, lengths),)
    if extra_cache is not None and extra_indices is not None:
        scopes += (KeyScope(extra_cache, extra_indices, extra_lengths),)
    attend(q, scopes, scale, sink, out, None, lse, not batch_invariant)
    return out, lse
