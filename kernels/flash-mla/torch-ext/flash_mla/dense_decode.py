"""Dense decode: attention over every token of each request in a paged cache."""

from typing import Any

import torch
from torch import Tensor

from ._ops import add_op_namespace_prefix
from ._runtime import check_tensor
from .attention import attend_dense
from .formats import allocate_decode_outputs, check_plain_cache
from .scope import PagedKeys


def check_paged_keys(q: Tensor, k_cache: Tensor, block_table: Any, cache_seqlens: Any) -> None:
    batch, _s_q, heads, _head_dim = q.shape
    check_plain_cache("k_cache", k_cache, q, "h_kv")
    kv_heads = k_cache.shape[2]
    if kv_heads < 1 or heads % kv_heads != 0:
        raise ValueError(f"k_cache must have a number of heads that divides q's {heads}, got {kv_heads}")
    check_tensor("block_table", block_table, (batch, "max_blocks"), (torch.int32,), q.device)
    check_tensor("cache_seqlens", cache_seqlens, (batch,), (torch.int32,), q.device)


torch.library.define(
    add_op_namespace_prefix("dense_decode"),
    "(Tensor q, Tensor cache, Tensor table, Tensor lengths, float scale, bool causal, bool batch_invariant)"
    " -> (Tensor, Tensor)",
)
torch.library.register_fake(add_op_namespace_prefix("dense_decode"), allocate_decode_outputs)


@torch.library.impl(add_op_namespace_prefix("dense_decode"), "default")
def _dense_decode(
    q: Tensor, cache: Tensor, table: Tensor, lengths: Tensor, scale: float, causal: bool, batch_invariant: bool
) -> tuple[Tensor, Tensor]:
    batch, s_q, heads, head_dim = q.shape
    kv_heads = cache.shape[2]
    group = heads // kv_heads
    # All of a KV head's tokens and query heads become the rows of one query, so that its keys are read once.
    by_kv_head = q if kv_heads == 1 else q.unflatten(2, (kv_heads, group)).transpose(1, 2)
    rows = by_kv_head.reshape(batch, kv_heads, s_q * group, head_dim)
    out, lse = allocate_decode_outputs(q)
    attend_dense(rows, PagedKeys(cache, table, lengths), scale, s_q if causal else 1, out, lse, not batch_invariant)
    if s_q > 1 and kv_heads > 1:
        out, lse = (_by_token(x, kv_heads) for x in (out, lse))
    return out, lse


def _by_token(result: Tensor, kv_heads: int) -> Tensor:
    """Reorder a [b, s_q, h_q, ...] that was filled as [b, h_kv, s_q, group, ...]."""
    batch, s_q, heads, *rest = result.shape
    return result.view(batch, kv_heads, s_q, heads // kv_heads, *rest).transpose(1, 2).contiguous().view(result.shape)
